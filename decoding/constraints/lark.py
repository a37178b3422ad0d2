"""Writes grammars in llguidance's Lark dialect."""

import json

_quote = json.JSONEncoder(ensure_ascii=False).encode


def literal(text: str) -> str:
    """An expression that matches exactly this text, whatever it holds."""
    return _quote(text).replace("\x7f", r"\u007f")


def token(token_id: int) -> str:
    """An expression that matches one token by id: the only way to match a control token."""
    return f"<[{token_id}]>"


class LarkBuilder:
    """Collects rules under generated names, so that no user's text becomes a name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._num_names = 0

    def reserve(self, prefix: str = "r") -> str:
        """A name to `define` later, for recursion. A prefix in capitals names a terminal."""
        self._num_names += 1
        return f"{prefix}{self._num_names}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")

    def rule(self, body: str) -> str:
        return self._shared("r", body)

    def terminal(self, body: str) -> str:
        return self._shared("T", body)

    def build(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines, ""])

    def _shared(self, prefix: str, body: str) -> str:
        key = (prefix, body)
        if key not in self._names:
            self._names[key] = self.reserve(prefix)
            self.define(self._names[key], body)
        return self._names[key]
