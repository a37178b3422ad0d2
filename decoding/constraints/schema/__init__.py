"""JSON Schema to grammar rules, and the final check.

document -> expansion (shapes) -> closing -> subtraction -> plan (with strings and numbers) -> rules
"""

from decoding.constraints.schema.compiler import Schema
from decoding.constraints.schema.errors import Note, SchemaError, Violation

__all__ = ["Note", "Schema", "SchemaError", "Violation"]
