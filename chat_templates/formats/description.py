"""The one description of a call format, from which its grammar, its parser and its built-in prompt all come."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from chat_templates.formats.arguments.as_json import JSON
from chat_templates.formats.arguments.syntax import Syntax

# The texts that may stand at one place. The first is the one that we write ourselves.
Spellings = tuple[str, ...]
# In a spelling, this stands for nine letters or digits.
CALL_ID = "\0"
CALL_ID_PATTERN = "[A-Za-z0-9]{9}"


@dataclass(frozen=True)
class Form:
    """One way to write a call: opener, before_name, name, after_name, arguments, after_arguments.

    In a list, a separator then leads to the next name, or a closer ends the list.
    """

    openers: Spellings
    name: str  # with {} for the tool's name, and whatever delimits it
    before_name: Spellings = ("",)
    after_name: Spellings = ("",)
    syntax: Syntax = JSON
    after_arguments: Spellings = ("",)
    separators: Spellings = ()
    closers: Spellings = ()
    no_calls: Spellings = ()  # after the opener, a list with nothing in it
    # Without a marker, an opener is ordinary text unless a declared name follows. At most one form of a format.
    has_marker: bool = True

    def head(self, name: str) -> str:
        """A turn's first call, up to its arguments."""
        return self.openers[0] + self.before_name[0] + self.name.format(name) + self.after_name[0]

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        opening = self.openers[0] + self.before_name[0]
        bodies = [
            self.name.format(name) + self.after_name[0] + self.syntax.write(arguments) + self.after_arguments[0]
            for name, arguments in calls
        ]
        if self.separators:
            return opening + self.separators[0].join(bodies) + self.closers[0]
        return "\n".join(opening + body for body in bodies)


@dataclass(frozen=True)
class CallFormat:
    name: str
    forms: tuple[Form, ...]  # all are accepted; the built-in prompt teaches the first
    markers: tuple[str, ...]  # the parts of the forms that are tokens, where the vocabulary has them
    # The built-in prompt, from each tool as JSON and an example call.
    instructions: Callable[[list[str], str], str]
    joiners: str = ""  # signs that a model may put between two calls, beside whitespace

    @property
    def is_plain_json(self) -> bool:
        """JSON on one line, behind one marker."""
        openers = {opener for form in self.forms for opener in form.openers}
        return len(openers) == 1 and all(form.has_marker and form.syntax == JSON for form in self.forms)


def usual_instructions(tools: list[str], example: str) -> str:
    listing = "\n".join(tools)
    return (
        f"These tools are yours to call:\n<tools>\n{listing}\n</tools>\n\n"
        f"When a tool helps with the request, call it in exactly this form:\n{example}\n"
        "You will then be given its result. When no tool helps, answer in words."
    )
