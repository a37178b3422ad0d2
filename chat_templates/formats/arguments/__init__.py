"""The ways in which call formats write a tool's arguments, and how each is read back as JSON."""
