"""Rewrites what is not valid JSON Schema into what its author plainly meant, and lists each change."""
