"""From JSON Schema keywords to a union of shapes, each of one JSON type."""
