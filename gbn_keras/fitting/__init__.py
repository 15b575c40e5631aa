"""`AdversarialModel` and the parts of its training and validation steps."""
