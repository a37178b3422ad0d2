"""Walks a malformed schema, rereads each subschema, and repairs the local references that lead nowhere."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from decoding.constraints.schema import limits
from decoding.constraints.schema.errors import Reread
from decoding.constraints.schema.keywords import DEFINITIONS, children, follow
from decoding.constraints.schema.loose.subschemas import reread_keywords


class _Place(NamedTuple):
    raw: dict[str, Any]
    path: str
    parent: "_Place | None"
    resource: "_Place | None"  # The nearest enclosing subschema with an `$id`, where local references start.


def reread(root: dict[str, Any]) -> list[Reread]:
    """Changes the schema in place. What has no plain meaning stays, for the document to refuse."""
    return _Rereader().run(root)


class _Rereader:
    def __init__(self) -> None:
        self._rereads: list[Reread] = []
        self._places: list[_Place] = []
        self._seen: set[int] = set()
        self._anchors: set[str] = set()
        # The paths of the definitions of each name, by the path of the subschema that holds them.
        self._definitions: dict[str, dict[str, str]] = {}

    def run(self, root: dict[str, Any]) -> list[Reread]:
        self._walk(top := _Place(root, "", None, None), 0)
        for place in self._places:
            if isinstance(reference := place.raw.get("$ref"), str):
                self._repair(place, place.resource or top, reference)
        return self._rereads

    def _walk(self, place: _Place, depth: int) -> None:
        raw, path = place.raw, place.path
        if id(raw) in self._seen or depth > limits.MAX_NESTING or len(self._seen) > limits.MAX_SUBSCHEMAS:
            return
        self._seen.add(id(raw))
        self._rereads += [Reread(path, *change) for change in reread_keywords(raw)]
        if isinstance(identifier := raw.get("$id"), str) and not identifier.startswith("#"):
            place = place._replace(resource=place)
        self._places.append(place)
        names = (raw.get(keyword) for keyword in ("$anchor", "$dynamicAnchor", "$id", "id"))
        self._anchors.update(name.removeprefix("#") for name in names if isinstance(name, str))
        for keyword, child_path, child in children(raw, path):
            if keyword in DEFINITIONS:
                self._definitions.setdefault(child_path.rpartition("/")[2], {})[path] = child_path
            self._walk(_Place(child, child_path, place, place.resource), depth + 1)

    def _repair(self, place: _Place, resource: _Place, reference: str) -> None:
        is_local, fragment = reference.startswith("#"), unquote(reference.removeprefix("#"))
        if not fragment or fragment in self._anchors:
            return
        if is_local and fragment.startswith("/") and (target := follow(resource.raw, fragment)) is not None:
            if isinstance(target, dict):
                # It may lie where the walk does not go, like OpenAPI's `components`.
                self._walk(_Place(target, resource.path + fragment, resource, resource), 0)
            return
        path = self._definition(fragment.rpartition("/")[2] if is_local else fragment, place)
        if path and path.startswith(f"{resource.path}/"):
            place.raw["$ref"] = "#" + quote(path.removeprefix(resource.path), safe="/$")
            meant = f"#{path}"
        elif is_local:
            del place.raw["$ref"]
            meant = "any value"
        else:
            return
        self._rereads.append(Reread(place.path, "$ref", f"{reference[:200]!r} leads nowhere, and is read as {meant}"))

    def _definition(self, name: str, place: _Place) -> str | None:
        """The path of the nearest enclosing definition of that name, or else of the only one."""
        paths = self._definitions.get(name, {})
        only = next(iter(paths.values())) if len(paths) == 1 else None
        return next((paths[outer.path] for outer in _enclosing(place) if outer.path in paths), only)


def _enclosing(place: _Place | None) -> Iterator[_Place]:
    while place:
        yield place
        place = place.parent
