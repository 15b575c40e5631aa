from gbn_core.predictor import BATCH_SIZE, Predictor, describe_guesses  # noqa  # SHIM
Caller = Predictor.of
