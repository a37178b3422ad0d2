"""One schema's rules, written once and then added to any number of grammars."""

from decoding.constraints.lark import LarkBuilder

# Stands on both sides of a name's number. Literals and regexes always escape it, so users' text holds none.
_MARK = "\0"


class Fragment:
    def __init__(self) -> None:
        self._num_names = 0
        self._terminals: dict[str, int] = {}
        # Each body is split at the marks: its odd parts are the numbers of names.
        self._rules: dict[int, tuple[str, list[str]]] = {}

    @property
    def num_names(self) -> int:
        return self._num_names

    @property
    def num_bytes(self) -> int:
        return sum(map(len, self._terminals)) + sum(sum(map(len, parts)) for _, parts in self._rules.values())

    def reserve(self) -> str:
        self._num_names += 1
        return f"{_MARK}{self._num_names - 1}{_MARK}"

    def define(self, name: str, body: str, parameter: str = "") -> None:
        self._rules[_number(name)] = parameter, body.split(_MARK)

    def terminal(self, body: str) -> str:
        if body not in self._terminals:
            self._terminals[body] = _number(self.reserve())
        return f"{_MARK}{self._terminals[body]}{_MARK}"

    def depth(self, start: str) -> int:
        """How deeply llguidance will recurse: it compiles each rule where it first meets its name."""
        unvisited = dict(self._rules)
        stack, deepest = [iter([start.strip(_MARK)])], 0
        while stack:
            deepest = max(deepest, len(stack))
            if (number := next(stack[-1], None)) is None:
                stack.pop()
            elif rule := unvisited.pop(int(number), None):
                stack.append(iter(rule[1][1::2]))
        return deepest

    def add_to(self, builder: LarkBuilder, start: str) -> str:
        """Returns the builder's name for `start`."""
        names = {str(number): builder.terminal(body) for body, number in self._terminals.items()}
        names |= {str(number): builder.reserve() for number in self._rules}
        for number, (parameter, parts) in self._rules.items():
            named = parts.copy()
            named[1::2] = [names[part] for part in parts[1::2]]
            builder.define(names[str(number)] + parameter, "".join(named))
        return names[start.strip(_MARK)]


def _number(name: str) -> int:
    return int(name.strip(_MARK))
