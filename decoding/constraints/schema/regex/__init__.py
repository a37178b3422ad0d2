"""From a schema's `pattern` to a Lark terminal."""
