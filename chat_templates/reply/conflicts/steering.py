"""Where the mask leads the model on, what came of it shows only once the call or the answer is whole."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from chat_templates.events import Conflict
from chat_templates.formats.arguments.outline import Path
from chat_templates.reply.check_error import ConflictError
from chat_templates.reply.conflicts.same_meaning import says_the_same
from decoding.constraints.schema.errors import pointer

# From the finished value to the conflict that the reply lists, if any. May raise ConflictError.
Review = Callable[[Any], Conflict | None]

MISSING: Any = object()


def value_at(value: Any, path: Path) -> Any:
    try:
        for step in path:
            value = value[int(step) if isinstance(value, list) else step]
    except (LookupError, TypeError, ValueError):
        return MISSING
    return value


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
        later = list(members.values())[num_keys:]
        wanted, written = list(_leaves(conflict.wanted)), list(_leaves(later))
        # That some other flag is true says nothing about this one.
        if all(not isinstance(leaf, bool) and any(says_the_same(leaf, other) for other in written) for leaf in wanted):
            return replace(conflict, outcome="respelled", delivered=conflict.wanted)
        if conflict.tool is None:
            return replace(conflict, outcome="dropped")
        members[path[-1]] = conflict.wanted
        raise ConflictError(conflict, value)

    return review


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _leaves(member)
    else:
        yield value
