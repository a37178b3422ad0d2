"""From generated token ids to turn events, with every call checked."""
