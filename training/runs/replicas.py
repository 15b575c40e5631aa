from training.runs.compiled_steps import CompiledSteps as ReplicatedSteps  # noqa: F401
