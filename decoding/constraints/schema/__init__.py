"""JSON Schema to grammar rules, and the final check.

`loose` repairs sloppy schemas, `document` resolves references, `normal_form` turns keywords into unions of shapes,
and `grammar` writes those as Lark rules for the mask. `check` validates a finished value against the schema itself.
"""

from decoding.constraints.schema.compiler import Schema
from decoding.constraints.schema.errors import Note, Reread, SchemaError, SchemaLimitError, Violation
from decoding.constraints.schema.memo import memo_scope

__all__ = ["Note", "Reread", "Schema", "SchemaError", "SchemaLimitError", "Violation", "memo_scope"]
