"""JSON Schema to grammar rules, and the final check.

`document` resolves references, `normal_form` turns keywords into unions of shapes, and `grammar` writes those as
Lark rules for the mask. `check` validates a finished value against the schema itself.
"""

from decoding.constraints.schema.compiler import Schema
from decoding.constraints.schema.errors import Note, SchemaError, Violation

__all__ = ["Note", "Schema", "SchemaError", "Violation"]
