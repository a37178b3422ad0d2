"""The paged KV cache: allocates pages, and keeps full ones in a prefix cache."""

import heapq
import itertools
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from decoding.engine.states import State, StateSnapshots

# The serial number of the prefix before a page, and the page's tokens. Serial numbers are never reused,
# so a key names one exact prefix: there is no hash to collide.
# The first page has the cache scope in place of a serial number.
_Serial = int | str
_Key = tuple[_Serial, tuple[int, ...]]


@dataclass(slots=True)
class PageTable:
    """The pages of one sequence, in order."""

    page_ids: array = field(default_factory=lambda: array("i"))  # type: ignore[type-arg]
    num_published: int = 0  # leading pages that are in the prefix cache
    serial: _Serial = ""  # of the prefix that the published pages hold
    state: State = field(default_factory=dict)  # of recurrent layers, after the computed tokens
    num_shared_tokens: int = 0  # the prefix cache's hit, before it was cut back to a state snapshot


class PagePool:
    """Each page is either free, held by tables, or idle: held by none but still in the prefix cache."""

    def __init__(
        self, num_pages: int, page_size: int, caches_prefixes: bool = True, max_snapshots: int | None = None
    ) -> None:
        self.num_pages = num_pages
        self.needs_snapshots = caches_prefixes and max_snapshots is not None
        self._snapshots = StateSnapshots(max_snapshots or 0)
        self.page_size = page_size
        self._caches_prefixes = caches_prefixes
        self._free = list(range(num_pages))  # a heap: lowest first keeps a sequence's pages adjacent
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._num_holders = [0] * num_pages
        self._cache: dict[_Key, tuple[int, _Serial]] = {}  # -> (page id, serial number)
        self._keys: dict[int, _Key] = {}
        self._serials = itertools.count(1)

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._idle)

    def open(self, token_ids: list[int], max_reused: int, cache_scope: str = "") -> PageTable | None:
        """A table with room for the tokens, which starts with cached pages for up to `max_reused` of them."""
        table, size, serials = PageTable(serial=cache_scope), self.page_size, list[_Serial]()
        for page_tokens in itertools.islice(zip(*[iter(token_ids)] * size, strict=False), max_reused // size):
            found = self._cache.get((table.serial, page_tokens))
            if found is None:
                break
            table.page_ids.append(found[0])
            table.serial = found[1]
            serials.append(table.serial)
        table.num_shared_tokens = len(serials) * size
        while self.needs_snapshots and serials and table.serial not in self._snapshots:
            del table.page_ids[-1], serials[-1]
            table.serial = serials[-1] if serials else cache_scope
        table.num_published = len(table.page_ids)
        idle_ids = list(filter(self._idle.__contains__, table.page_ids))
        if self._num_missing(table, len(token_ids)) > self.num_available - len(idle_ids):
            return None
        if table.serial in self._snapshots:
            if (state := self._snapshots.restore(table.serial)) is None:
                return self.open(token_ids, max_reused, cache_scope)
            table.state = state
        for page_id in idle_ids:
            del self._idle[page_id]
        for page_id in table.page_ids:
            self._num_holders[page_id] += 1
        self.grow(table, len(token_ids))
        return table

    def take_snapshot(self, table: PageTable) -> None:
        """The table's state must stand just after its published pages."""
        self._snapshots.save(table.serial, table.state)

    def capacity(self, table: PageTable) -> int:
        return len(table.page_ids) * self.page_size

    def grow(self, table: PageTable, num_tokens: int) -> bool:
        """Make room for this many tokens, or change nothing and return False."""
        num_missing = self._num_missing(table, num_tokens)
        if num_missing > self.num_available:
            return False
        while len(self._free) < num_missing:
            self._forget(next(iter(self._idle)))
        for _ in range(num_missing):
            page_id = heapq.heappop(self._free)
            self._num_holders[page_id] = 1
            table.page_ids.append(page_id)
        return True

    def shrink(self, table: PageTable, num_tokens: int) -> None:
        """Give back the pages past this many tokens. Last first, so that shared prefixes are evicted last."""
        for _ in range(-self._num_missing(table, num_tokens)):
            page_id = table.page_ids.pop()
            self._num_holders[page_id] -= 1
            if self._num_holders[page_id] == 0:
                if page_id in self._keys:
                    self._idle[page_id] = None
                else:
                    heapq.heappush(self._free, page_id)

    def publish(self, table: PageTable, token_ids: list[int], num_tokens: int) -> None:
        """Add the full pages among the first tokens to the prefix cache. They are never written again."""
        size = self.page_size
        while self._caches_prefixes and table.num_published < num_tokens // size:
            start = table.num_published * size
            key = (table.serial, tuple(token_ids[start : start + size]))
            if key in self._cache:
                # Two sequences computed the same page. The newer copy takes over, as the one used last.
                older_id, table.serial = self._cache[key]
                self._forget(older_id)
            else:
                table.serial = next(self._serials)
            page_id = table.page_ids[table.num_published]
            self._cache[key], self._keys[page_id] = (page_id, table.serial), key
            table.num_published += 1

    def clear_cache(self) -> None:
        self._snapshots.clear()
        for page_id in list(self._keys):
            self._forget(page_id)

    def _forget(self, page_id: int) -> None:
        del self._cache[self._keys.pop(page_id)]
        if page_id in self._idle:
            del self._idle[page_id]
            heapq.heappush(self._free, page_id)

    def _num_missing(self, table: PageTable, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size) - len(table.page_ids)
