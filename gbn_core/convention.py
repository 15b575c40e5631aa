from gbn_core.preprocessing import RETURNS, Preprocessing as Convention  # noqa  # SHIM
