"""Hermes calls, as Qwen2.5, Qwen3, Hermes, Granite and SmolLM3 write them, and SmolLM2's array of them.

<tool_call>
{"name": "get_weather", "arguments": {"city": "Oslo"}}
</tool_call>

<tool_call>[{"name": "get_weather", "arguments": {"city": "Oslo"}}]</tool_call>
"""

from chat_templates.formats.description import CallFormat, Form, usual_instructions

_MARKERS = ("<tool_call>", "</tool_call>")
_SINGLE = Form(
    openers=("<tool_call>",),
    before_name=('\n{"name": ',),
    name='"{}"',
    after_name=(', "arguments": ',),
    after_arguments=("}\n</tool_call>",),
)
_ARRAY = Form(
    openers=("<tool_call>",),
    before_name=('[{"name": ', '[\n{"name": '),
    name='"{}"',
    after_name=(', "arguments": ',),
    after_arguments=("}",),
    separators=(', {"name": ', ',\n{"name": '),
    closers=("]</tool_call>", "\n]</tool_call>"),
    no_calls=("[]</tool_call>",),
)


def _array_instructions(tools: list[str], example: str) -> str:
    return (
        "You are skilled at calling functions. Decide which of the functions below the user's question needs, "
        "and call one or more of them. If none of them fits, or a required parameter is unknown, say so.\n\n"
        f"Your tools:\n<tools>[{', '.join(tools)}]</tools>\n\n"
        f"Write all calls as one JSON list in exactly this format, with values of the right types:\n{example}"
    )


HERMES = CallFormat("hermes", (_SINGLE,), _MARKERS, usual_instructions)
HERMES_ARRAY = CallFormat("hermes-array", (_ARRAY,), _MARKERS, _array_instructions)
