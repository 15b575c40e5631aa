from gbn_core.output_type import SLACK, UnclearOutput  # noqa  # SHIM
UnclearOutput.ending = property(lambda self: self.last_operation)
