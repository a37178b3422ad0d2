"""Flags, typed settings and limits."""
