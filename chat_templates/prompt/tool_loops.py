"""Runs a template's loops over the tools once for each catalog, and not again in each request.

In the immutable sandbox, a loop can read only the variables that it names, itself or through its macros, and it can
change only namespaces among them. So its text and its changes are cached under the values of those variables. If one
of them is anything but plain data, such as the clock's function, the loop simply runs.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jinja2 import Undefined, nodes
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from chat_templates.prompt.cache import PromptCache
from chat_templates.prompt.messages import Catalog

# The template variable that holds a request's `CatalogMemo`.
MEMO_NAME = "_catalog_memo"

_PURE_GLOBALS = ("dict", "namespace", "raise_exception", "range")
# These would change their meaning inside a call block.
_IMPLICIT_NAMES = {"caller", "varargs", "kwargs", "self", "super"}
_SCOPES = (nodes.For, nodes.Macro, nodes.CallBlock, nodes.With, nodes.AssignBlock, nodes.FilterBlock, nodes.Block)


class ToolLoopWrapper(NodeTransformer):
    """Turns each loop over the tools into `{% call memo(number, variables) %} the loop {% endcall %}`."""

    def __init__(self, template: nodes.Template, numbers: Iterator[int]) -> None:
        self._numbers = numbers
        bindings = Counter(_bound_names(template))
        macros = (node for node in template.body if isinstance(node, nodes.Macro))
        self._macros = {macro.name: macro for macro in macros if bindings[macro.name] == 1}

    def visit(self, node: nodes.Node, local_names: frozenset[str] = frozenset()) -> Any:
        """`local_names` may be bound in the scopes around the node, and so hide the template's top-level ones."""
        # The name only picks the loops that are worth it. No result depends on that guess.
        if isinstance(node, nodes.For) and isinstance(node.iter, nodes.Name) and "tools" in node.iter.name:
            names = None if node.else_ or node.test else self._names_read(node, local_names)
            if names is not None:
                variables = nodes.List([nodes.Name(name, "load") for name in sorted(names)])
                arguments = [nodes.Const(next(self._numbers)), variables]
                call = nodes.Call(nodes.Name(MEMO_NAME, "load"), arguments, [], None, None)
                # Which scope first names a variable decides how Jinja looks it up, so the outer one names what it did.
                return [nodes.ExprStmt(node.iter), nodes.Scope([nodes.CallBlock(call, [], [], [node])])]
        if isinstance(node, _SCOPES):
            local_names |= set(_bound_names(node))
        return self.generic_visit(node, local_names)

    def _names_read(self, loop: nodes.For, local_names: frozenset[str]) -> set[str] | None:
        """All that it could read from outside, and maybe more. None if the values at the loop would not tell."""
        names, macros_seen = _used_names(loop), set[str]()
        while new_macros := (names & self._macros.keys()) - macros_seen:
            macros_seen |= new_macros
            for macro in map(self._macros.__getitem__, new_macros):
                outer_names = _used_names(macro) - {parameter.name for parameter in macro.args}
                if outer_names & local_names:
                    return None
                names |= outer_names
        return None if names & _IMPLICIT_NAMES else names - macros_seen - {"loop"}


def _used_names(node: nodes.Node) -> set[str]:
    loaded = {name.name for name in node.find_all(nodes.Name) if name.ctx == "load"}
    return loaded | {reference.name for reference in node.find_all(nodes.NSRef)}


def _bound_names(node: nodes.Node) -> list[str]:
    stored = [name.name for name in node.find_all(nodes.Name) if name.ctx != "load"]
    return stored + [macro.name for macro in node.find_all(nodes.Macro)]


class CatalogMemo:
    """One request's access to the cached work on its tools. The sandbox hides the attributes from the template."""

    def __init__(self, cache: PromptCache, scope: str, catalog: Catalog | None, functions: Mapping[str, Any]) -> None:
        self._cache, self._scope, self._catalog = cache, scope, catalog
        self._labels = {id(functions[name]): name for name in _PURE_GLOBALS}
        if catalog is not None:
            self._labels[id(catalog.tools)] = "tools"

    def __call__(self, loop_number: int, values: list[Any], caller: Callable[[], str]) -> str:
        namespaces = [value for value in values if isinstance(value, Namespace)]
        fingerprints = tuple(self._fingerprint(value, namespaces) for value in values)
        if self._catalog is None or None in fingerprints:
            return caller()
        key = (self._catalog.digest, loop_number, fingerprints)
        if (cached := self._cache.find(self._scope, key)) is None:
            text = caller()
            if _is_plain(states := [dict(_attributes(namespace)) for namespace in namespaces]):
                self._cache.store(self._scope, key, (text, states))
            return text
        text, states = cached
        for namespace, state in zip(namespaces, states, strict=True):
            _attributes(namespace).update(state)
        return text

    def to_json(self, write: Callable[..., str], value: Any, *arguments: Any, **options: Any) -> str:
        """Some templates write all the tools at once, without a loop."""
        if self._catalog is None or value is not self._catalog.tools or not _is_plain([arguments, options]):
            return write(value, *arguments, **options)
        key = (self._catalog.digest, "tojson", repr((arguments, options)))
        return self._cache.get(self._scope, key, lambda: write(value, *arguments, **options))

    def _fingerprint(self, value: Any, namespaces: list[Namespace]) -> str | None:
        """Equal only for values that a template cannot tell apart."""
        if isinstance(value, Undefined):
            return "undefined"
        if isinstance(value, Namespace):  # the index tells whether two variables hold the same one
            return f"{namespaces.index(value)}: {value!r}" if _is_plain(_attributes(value)) else None
        return self._labels.get(id(value)) or (repr(value) if _is_plain(value) else None)


def _attributes(namespace: Namespace) -> dict[str, Any]:
    return namespace._Namespace__attrs


def _is_plain(value: Any) -> bool:
    kind = type(value)
    if kind in (list, tuple, dict):
        return all(map(_is_plain, value.items() if kind is dict else value))
    return value is None or kind in (str, int, float, bool)
