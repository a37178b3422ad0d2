"""The calls of Llama 3.1 to 3.3. The JSON may be indented, open with its type, and follow <|python_tag|>.

{"name": "get_weather", "parameters": {"city": "Oslo"}}
<|python_tag|>get_weather.call(city="Oslo")
<function=get_weather>{"city": "Oslo"}</function>
"""

from dataclasses import replace

from chat_templates.formats.arguments.as_json import INDENTED_JSON
from chat_templates.formats.arguments.as_python import PYTHON
from chat_templates.formats.description import CallFormat, Form, usual_instructions
from chat_templates.formats.pythonic import PYTHON_TAG

_INDENTS = ("\n    ", "\n  ")
_OPENINGS = tuple(
    f'{{{indent}{kind}"name": ' for indent in ("", *_INDENTS) for kind in ("", f'"type": "function",{indent or " "}')
)
_JSON = Form(
    openers=_OPENINGS,
    name='"{}"',
    after_name=tuple(f',{gap}"{key}": ' for key in ("parameters", "arguments") for gap in (" ", *_INDENTS)),
    syntax=INDENTED_JSON,
    after_arguments=("}", "\n}"),
    has_marker=False,
)
_TAGGED_JSON = replace(_JSON, openers=(PYTHON_TAG,), before_name=_OPENINGS, has_marker=True)
_METHOD = Form(openers=(PYTHON_TAG,), name="{}.call(", syntax=PYTHON)
_FUNCTION = Form(openers=("<function=",), name="{}>", syntax=INDENTED_JSON, after_arguments=("</function>",))

LLAMA3 = CallFormat("llama3", (_JSON, _TAGGED_JSON, _METHOD, _FUNCTION), (PYTHON_TAG,), usual_instructions, ";,")
