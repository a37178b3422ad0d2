"""Tells the model of a conflict, as a careful client would, and checks that its next try is a correction."""

import re
from dataclasses import replace
from typing import Any

from chat_templates.events import Conflict
from chat_templates.formats.arguments.as_json import write_json
from chat_templates.formats.arguments.outline import MISSING, Path, value_at
from chat_templates.reply.check_error import ConflictError
from chat_templates.reply.conflicts.given_texts import GivenTexts
from chat_templates.reply.conflicts.same_meaning import is_said_in
from chat_templates.request import Call, Message, TurnRequest

_PENDING_RESULT = "Accepted. The result comes later, so do not make this call again."
_HINT = "{} again only if a valid value means the same."
# Where the model cannot answer in text, this is its way out: the same conflict again ends the turn with an error.
_FORCED_HINT = _HINT + " If none does, repeat it unchanged."


def describe(conflict: Conflict) -> str:
    return f"{conflict.path.removeprefix('/') or conflict.tool or 'answer'}: {conflict.message}"


def next_request(request: TurnRequest, sent: Message, error: ConflictError, may_decline: bool) -> TurnRequest:
    """The request with the failed attempt and its error added. `sent` is all that came before the conflict."""
    conflict, messages = error.conflict, list(request.messages)
    hint = _HINT if may_decline else _FORCED_HINT
    if conflict.tool is None:
        note = f"That answer is not valid. {describe(conflict)}. {hint.format('Answer')}"
        added = [replace(sent, content=error.own_text), Message("user", note)]
    else:
        # As JSON: small models repeat a note in prose to the user, word for word.
        note = write_json({"error": f"The call was not run. {describe(conflict)}.", "hint": hint.format("Call")})
        unnamed = (*sent.calls, Call("", conflict.tool, error.own_text))
        # Mistral's templates insist on nine characters.
        calls = tuple(replace(call, id=f"retry{len(messages) + index:04}") for index, call in enumerate(unnamed))
        prefill = messages.pop().content if request.continues_last_message else ""
        added = [replace(sent, content=prefill + sent.content, calls=calls)]
        added += [Message("tool", note if c is calls[-1] else _PENDING_RESULT, call_id=c.id) for c in calls]
    return replace(request, messages=(*messages, *added), adds_generation_prompt=True, continues_last_message=False)


def is_bent(error: ConflictError, value: Any, may_decline: bool, given: GivenTexts) -> bool:
    """Whether a retry has left out or cut short what the model wanted, or changed it only as it could not decline."""
    conflict = error.conflict
    written, wanted = delivered_value(conflict, value), conflict.wanted
    if written is MISSING:
        return not (wanted is None or conflict.keyword in ("json", "duplicate key") or _has_moved(error, value))
    if isinstance(written, list) and isinstance(wanted, list):
        return len(written) < len(wanted) and any(item not in written for item in wanted)
    if isinstance(written, dict) and isinstance(wanted, dict):
        return written.keys() < {key for key, member in wanted.items() if member is not None}
    if not may_decline and all(type(item) in (int, float) for item in (written, wanted)):
        return written != wanted
    is_restated = conflict.keyword == "json" or is_said_in(wanted, written) or _words(wanted) == _words(written)
    if not (may_decline or is_restated) and (conflict.keyword in ("enum", "const") or given.has(str(wanted))):
        return True
    if written == wanted or not all(type(item) in (str, int, float) for item in (written, wanted)):
        return False
    return str(written) != str(wanted) and str(wanted).startswith(str(written))


def delivered_value(conflict: Conflict, value: Any) -> Any:
    return value_at(value, _path(conflict))


def _has_moved(error: ConflictError, value: Any) -> bool:
    """Whether the retry has put the refused key's value under another key."""
    before, after = (value_at(whole, _path(error.conflict)[:-1]) for whole in (error.own_value, value))
    if not (isinstance(before, dict) and isinstance(after, dict)):
        return False
    changed = [member for key, member in after.items() if before.get(key, MISSING) != member]
    return is_said_in(error.conflict.wanted, changed)


def _words(value: Any) -> list[str]:
    """Equal for 14/03/2027 and 2027-03-14."""
    return sorted(word.lstrip("0") for word in re.findall(r"[^\W_]+", str(value).casefold()))


def _path(conflict: Conflict) -> Path:
    return tuple(step.replace("~1", "/").replace("~0", "~") for step in conflict.path.split("/")[1:])
