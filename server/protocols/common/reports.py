"""What a reply tells of conflicts and of schemas. Each list is left out when it is empty."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from chat_templates.events import Conflict
from chat_templates.request import SchemaNote
from server.http.errors import ApiError

if TYPE_CHECKING:  # errors are answered while the model loads, and this import takes seconds
    from server.service.prepare import PreparedTurn


def conflicts_field(conflicts: Sequence[Conflict]) -> dict[str, Any]:
    return {"conflicts": conflicts} if conflicts else {}


def schema_notes_field(turn: "PreparedTurn", protocol_notes: Sequence[SchemaNote]) -> dict[str, Any]:
    notes = [*protocol_notes, *turn.grammar.schema_notes]
    return {"schema_notes": notes} if notes else {}


def conflicts_behind(error: ApiError) -> Sequence[Conflict]:
    """Those of the turn that failed with this error."""
    return getattr(error.__cause__, "conflicts", ())


def conflict_log_facts(conflicts: Sequence[Conflict]) -> dict[str, int | str]:
    """No tool, path or value: those are the client's text."""
    kinds = ",".join(sorted({f"{conflict.keyword}:{conflict.outcome}" for conflict in conflicts}))
    return {"conflicts": len(conflicts), "conflict_outcomes": kinds} if conflicts else {}
