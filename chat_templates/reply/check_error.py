"""A call or an answer that breaks its schema, as the client is told of it."""

import json

from chat_templates.events import Conflict
from chat_templates.request import RequestError
from decoding.constraints.schema import Violation
from decoding.constraints.schema.errors import pointer

_MAX_QUOTED_LENGTH = 200


class _SchemaFailure(RequestError):
    def __init__(self, tool_name: str | None, path: str, keyword: str, cause: str) -> None:
        what = "The answer" if tool_name is None else f"The call to '{tool_name}'"
        message = f"{what} failed its schema's '{keyword}' at {path or 'the top level'}: {cause}"
        if tool_name is None:
            super().__init__(message, "answer", "json_validate_failed")
        else:
            super().__init__(message, "tools", "tool_call_failed")


class CheckError(_SchemaFailure):
    """The mask let a value through that the check refuses. That value has not been sent."""

    def __init__(self, tool_name: str | None, violation: Violation, offset: int) -> None:
        super().__init__(tool_name, pointer("", *violation.path), violation.keyword, violation.message)
        self.violation = violation
        # In bytes of the reply, as `Vocabulary.spell` writes its tokens.
        self.value_start = offset
        self.span = (offset + violation.span[0], offset + violation.span[1])


class ConflictError(_SchemaFailure):
    """The model means something that no valid value says."""

    def __init__(self, conflict: Conflict, own_value: object) -> None:
        wanted = json.dumps(conflict.wanted, ensure_ascii=False)[:_MAX_QUOTED_LENGTH]
        cause = f"{conflict.message}. The model wanted {wanted}."
        super().__init__(conflict.tool, conflict.path, conflict.keyword, cause)
        self.conflict = conflict
        self.own_value = own_value  # the arguments or the answer that it wanted
        self.own_text = json.dumps(own_value, ensure_ascii=False)
