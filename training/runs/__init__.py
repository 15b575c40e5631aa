"""A training run: its folder, its model, its loop and its checkpoints."""
