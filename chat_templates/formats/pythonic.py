"""A Python list of calls, as Llama 3.2 and 3.3 write it when they are asked to.

[get_weather(city="Oslo"), get_time(zone='CET')]
"""

from dataclasses import replace

from chat_templates.formats.arguments.as_python import PYTHON
from chat_templates.formats.description import CallFormat, Form, usual_instructions

PYTHON_TAG = "<|python_tag|>"

_LIST = Form(openers=("[",), name="{}(", syntax=PYTHON, separators=(", ", ",\n"), closers=("]",), has_marker=False)
_TAGGED = replace(_LIST, openers=(PYTHON_TAG,), before_name=("[",), has_marker=True)

PYTHONIC = CallFormat("pythonic", (_LIST, _TAGGED), (PYTHON_TAG,), usual_instructions, joiners=",")
