from gbn_core.output_type import are_alike  # noqa  # SHIM
