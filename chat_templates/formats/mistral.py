"""Mistral's calls: the newer form, and the array of Nemo and earlier models. The model's own ids are dropped.

[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}
[TOOL_CALLS][{"name": "get_weather", "arguments": {"city": "Oslo"}, "id": "abc123XYZ"}]
"""

from chat_templates.formats.description import CALL_ID, CallFormat, Form, usual_instructions

_SINGLE = Form(openers=("[TOOL_CALLS]",), name="{}", after_name=("[ARGS]", f"[CALL_ID]{CALL_ID}[ARGS]"))
_ARRAY = Form(
    openers=("[TOOL_CALLS]",),
    before_name=('[{"name": ', ' [{"name": '),
    name='"{}"',
    after_name=(', "arguments": ',),
    after_arguments=("}", f', "id": "{CALL_ID}"}}'),
    separators=(', {"name": ',),
    closers=("]",),
)

MISTRAL = CallFormat("mistral", (_SINGLE, _ARRAY), ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"), usual_instructions)
