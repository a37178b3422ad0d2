"""From a schema's normal form to Lark rules."""
