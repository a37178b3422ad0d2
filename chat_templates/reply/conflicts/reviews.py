"""What a reply lists for a repair. Where the mask leads the model on, that shows only once the value is whole."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from chat_templates.events import Conflict
from chat_templates.formats.arguments.outline import MISSING, Path, value_at
from chat_templates.reply.check_error import ConflictError
from chat_templates.reply.conflicts.same_meaning import is_said_in
from decoding.constraints.schema.errors import pointer

# From the finished arguments or answer to the conflict that the reply lists, if any. May raise ConflictError.
Review = Callable[[Any], Conflict | None]


def with_delivered_value(conflict: Conflict, path: Path) -> Review:
    def review(value: Any) -> Conflict:
        delivered = value_at(value, path)
        return replace(conflict, delivered=None if delivered is MISSING else delivered)

    return review


def missing_key(tool_name: str | None, path: Path, num_keys: int) -> Review:
    """The model wanted to close this object after `num_keys` keys."""

    def review(value: Any) -> Conflict | None:
        members = value_at(value, path)
        if not isinstance(members, dict) or len(members) <= num_keys:
            return None
        key, message = list(members)[num_keys], "the model left out a required key, and was asked for it"
        return Conflict(tool_name, pointer("", *path, key), "required", message, None, "completed", members[key])

    return review


def refused_key(conflict: Conflict, path: Path, num_keys: int) -> Review:
    """The model wanted this key after `num_keys` others. Its value must turn up under a real key, or it is lost."""

    def review(value: Any) -> Conflict | None:
        members = value_at(value, path[:-1])
        if not isinstance(members, dict) or path[-1] in members:  # only its place has changed
            return None
        if is_said_in(conflict.wanted, list(members.values())[num_keys:]):
            return replace(conflict, outcome="respelled", delivered=conflict.wanted)
        if conflict.tool is None:
            return replace(conflict, outcome="dropped")
        members[path[-1]] = conflict.wanted
        raise ConflictError(conflict, value)

    return review


def wrapped_value(conflict: Conflict, path: Path, own_value: Any) -> Review:
    """The model wanted a scalar where a container must stand. The scalar must turn up in it."""

    def review(value: Any) -> Conflict:
        if (container := value_at(value, path)) is MISSING or not is_said_in(conflict.wanted, container):
            raise ConflictError(conflict, own_value)
        return replace(conflict, outcome="respelled", delivered=container)

    return review
