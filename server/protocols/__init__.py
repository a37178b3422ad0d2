"""Each protocol translates a body to the internal request, and turn events to its own frames."""
