"""The call formats, by the names that `--call-format` takes. Detection tries them in this order."""

from chat_templates.formats.hermes import HERMES, HERMES_ARRAY
from chat_templates.formats.llama3 import LLAMA3
from chat_templates.formats.mistral import MISTRAL
from chat_templates.formats.pythonic import PYTHONIC
from chat_templates.formats.qwen_xml import QWEN_XML

FORMATS = {f.name: f for f in (HERMES, QWEN_XML, LLAMA3, MISTRAL, PYTHONIC, HERMES_ARRAY)}
