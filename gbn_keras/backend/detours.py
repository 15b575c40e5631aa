"""Old names, until their callers have moved."""

applicable = detour = inlined = prepared_for = None  # SHIM
