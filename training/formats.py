from gbn_core.migrations import require_known_format  # noqa: F401
from training.cells import as_cell  # noqa: F401
