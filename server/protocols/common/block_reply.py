"""For protocols whose reply is a list of content blocks, each opened, filled and closed before the next."""

import json
from abc import abstractmethod

from chat_templates.events import CallArguments, CallStart, Event, Reasoning, Text, TurnEnd
from server.protocols.common.encoding import Json
from server.protocols.common.respond import ReplyWriter
from server.protocols.common.tools import Catalog, ClientTool

Opener = Text | Reasoning | CallStart


class BlockReply(ReplyWriter):
    names_events = True
    turn_end: TurnEnd

    def __init__(self, catalog: Catalog, reports_loads: bool) -> None:
        """`reports_loads` is for a request that leaves the search for deferred tools to the server."""
        self.catalog = catalog
        self._reports_loads = reports_loads
        self._loaded: set[str] = set()
        self._opener: Opener | None = None  # the event that began the open block
        self._pieces: list[str] = []

    @abstractmethod
    def load_tool(self, client_tool: ClientTool) -> list[Json]:
        """Whole blocks of a search that finds this deferred tool. Clients refuse a call that no search precedes."""

    @abstractmethod
    def open_block(self, opener: Opener) -> list[Json]: ...

    @abstractmethod
    def add_text(self, opener: Opener, text: str) -> list[Json]: ...

    @abstractmethod
    def close_block(self, opener: Opener, text: str, is_cut_off: bool) -> list[Json]: ...

    def take(self, index: int, events: list[Event]) -> list[Json]:
        frames = []
        for event in events:
            if isinstance(event, TurnEnd):
                self.turn_end = event
                frames += self._close(is_cut_off=event.reason == "length")
            elif isinstance(event, CallStart) or (isinstance(event, Opener) and type(event) is not type(self._opener)):
                frames += self._close(is_cut_off=False) + self._load_if_deferred(event) + self.open_block(event)
                self._opener = event
            if isinstance(event, Text | Reasoning | CallArguments) and self._opener is not None:
                self._pieces.append(event.text)
                frames += self.add_text(self._opener, event.text)
        return frames

    def _load_if_deferred(self, opener: Opener) -> list[Json]:
        if not (self._reports_loads and isinstance(opener, CallStart)) or opener.name in self._loaded:
            return []
        self._loaded.add(opener.name)
        client_tool = self.catalog.by_name[opener.name]
        return [] if client_tool.deferred_definition is None else self.load_tool(client_tool)

    def _close(self, is_cut_off: bool) -> list[Json]:
        opener, text, self._opener, self._pieces = self._opener, "".join(self._pieces), None, []
        if isinstance(opener, CallStart):  # only arguments that were streamed eagerly can be unfinished
            is_cut_off = is_cut_off and not _is_json(text)
        return [] if opener is None else self.close_block(opener, text, is_cut_off)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
