"""The calls of Llama 3.1 to 3.3. The JSON may be indented or compact, open with its type, and follow <|python_tag|>.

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
_SPACES = (" ", "")
_OPENERS = (
    *(f'{{{indent}{kind}"name":' for indent in ("", *_INDENTS) for kind in ("", f'"type": "function",{indent or " "}')),
    '{ "name":',
    '{"type":"function","name":',
)
_KEYS = tuple(f',{gap}"{key}":' for key in ("parameters", "arguments") for gap in (*_SPACES, *_INDENTS))
_JSON = Form(
    openers=_OPENERS,
    before_name=_SPACES,
    name='"{}"',
    after_name=tuple(key + space for key in _KEYS for space in _SPACES),
    syntax=INDENTED_JSON,
    after_arguments=("}", "\n}", " }"),
    has_marker=False,
)
_TAGGED_JSON = replace(
    _JSON,
    openers=(PYTHON_TAG,),
    before_name=tuple(opener + space for opener in _OPENERS for space in _SPACES),
    after_name=tuple(f"{key} " for key in _KEYS),
    has_marker=True,
)
_METHOD = Form(openers=(PYTHON_TAG,), name="{}.call(", syntax=PYTHON)
_FUNCTION = Form(openers=("<function=",), name="{}>", syntax=INDENTED_JSON, after_arguments=("</function>",))

LLAMA3 = CallFormat("llama3", (_JSON, _TAGGED_JSON, _METHOD, _FUNCTION), (PYTHON_TAG,), usual_instructions, ";,")
