"""An internal request in, turn events out. Nothing here knows HTTP."""
