"""The Jinja environment in which requests are rendered."""

from typing import Any

import jinja2
from jinja2.runtime import Context, LoopContext
from jinja2.utils import Namespace
from transformers.utils.chat_template_utils import _compile_jinja_template

from chat_templates.prompt.tool_loops import MEMO_NAME

_DICT_ATTRIBUTES = frozenset(dir(dict))
# Jinja has no rule for these types but the one for names that begin with an underscore.
_PLAIN_TYPES = (str, LoopContext, Namespace)


def make_sandbox(source: str) -> jinja2.Environment:
    """transformers' own sandbox, with its filters, functions and tags, and with a `tojson` that knows a catalog.

    The checks on attributes take half of the time that a message needs, so the commonest ones get short cuts.
    """
    sandbox = _compile_jinja_template(source).environment
    write_json = sandbox.filters["tojson"]
    environment = sandbox.overlay()
    checked_attribute = environment.getattr

    @jinja2.pass_context
    def to_json(context: Context, value: Any, *arguments: Any, **options: Any) -> str:
        return context[MEMO_NAME].to_json(write_json, value, *arguments, **options)

    def get_attribute(owner: Any, name: str) -> Any:
        if type(owner) is dict and name not in _DICT_ATTRIBUTES:
            return owner[name] if name in owner else environment.undefined(obj=owner, name=name)
        return checked_attribute(owner, name)

    def is_safe_attribute(owner: Any, name: str, value: Any) -> bool:
        if type(owner) in _PLAIN_TYPES:
            return not name.startswith("_")
        return sandbox.is_safe_attribute(owner, name, value)

    environment.filters = sandbox.filters | {"tojson": to_json}
    environment.getattr, environment.is_safe_attribute = get_attribute, is_safe_attribute
    return environment
