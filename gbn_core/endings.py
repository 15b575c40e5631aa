from gbn_core.last_operation import IMAGES, LastOperation as Ending, last_operation_of as ending_of  # noqa  # SHIM
