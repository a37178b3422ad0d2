"""The calls of Qwen3-Coder, and of Qwen3.5 and later.

<tool_call>
<function=get_weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

from dataclasses import replace

from chat_templates.formats.arguments.as_tags import XML
from chat_templates.formats.description import CallFormat, Form, usual_instructions

_CALL = Form(
    openers=("<tool_call>",),
    before_name=("\n<function=",),
    name="{}>\n",
    syntax=XML,
    after_arguments=("\n</tool_call>",),
)
# After a sentence, Qwen3-Coder at times leaves out the opening tag.
_UNOPENED = replace(_CALL, openers=("<function=",), before_name=("",), has_marker=False)

QWEN_XML = CallFormat("qwen-xml", (_CALL, _UNOPENED), ("<tool_call>", "</tool_call>"), usual_instructions)
