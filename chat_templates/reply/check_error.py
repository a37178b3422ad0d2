"""A failed check, as the client is told of it and as resampling needs it."""

from chat_templates.request import RequestError
from decoding.constraints.schema import Violation


class CheckError(RequestError):
    """A call or an answer breaks its schema. The offending part has not been sent."""

    def __init__(self, tool_name: str | None, violation: Violation, offset: int) -> None:
        what = "The answer" if tool_name is None else f"The call to '{tool_name}'"
        path = "".join(f"/{part}" for part in violation.path) or "the top level"
        message = f"{what} failed its schema's '{violation.keyword}' at {path}: {violation.message}"
        if tool_name is None:
            super().__init__(message, "answer", "json_validate_failed")
        else:
            super().__init__(message, "tools", "tool_call_failed")
        # In bytes of the reply, as `Vocabulary.spell` writes its tokens.
        self.span = (offset + violation.span[0], offset + violation.span[1])
