"""A model that writes given replies. A request's seed is the index of its reply."""

import itertools
import json
from bisect import bisect_right
from pathlib import Path
from typing import NamedTuple

from decoding.batch import Batch, Pick, Picks


class Scripts(NamedTuple):
    pieces: list[str]  # by token id, with one character for each byte
    replies: list[list[int]]  # each with its end token

    def save(self, folder: Path) -> None:
        (folder / "scripts.json").write_text(json.dumps(self))

    @classmethod
    def load(cls, folder: Path) -> "Scripts":
        return cls(*json.loads((folder / "scripts.json").read_text()))


class ScriptedModel:
    """Goes by the bytes written so far, as jump-forward may split a reply into other tokens than its script has.

    Like a real model, it remembers nothing but its KV cache, so preemption, the prefix cache and rejected drafts
    need no handling. A slot holds the length in bytes of its sequence, up to and including its token.
    """

    def __init__(self, scripts: Scripts, num_pages: int, page_size: int) -> None:
        self._scripts = scripts
        self._lengths = list(map(len, scripts.pieces))
        self._token_ids = {piece: token_id for token_id, piece in enumerate(scripts.pieces)}
        # A tuple of numbers costs the garbage collector nothing.
        self._ends = [tuple(itertools.accumulate(self._lengths[i] for i in reply)) for reply in scripts.replies]
        self._page_size = page_size
        self._cache = memoryview(bytearray(4 * num_pages * page_size)).cast("i")

    def forward(self, batch: Batch) -> list[int]:
        """For each sample point, the number of bytes of the reply that come before it."""
        cache, size, lengths = self._cache, self._page_size, self._lengths
        rows = []
        for segment in batch.segments:
            pages, before = segment.page_ids, segment.start - 1
            total = cache[pages[before // size] * size + before % size] if segment.start else 0
            for position, token_id in enumerate(segment.token_ids, segment.start):
                total = cache[pages[position // size] * size + position % size] = total + lengths[token_id]
                rows.append((pages, position, total))
        offsets = []
        for point in batch.sample_points:
            pages, position, total = rows[point.row]
            prompt_end = position - point.reply_index
            offsets.append(total - cache[pages[prompt_end // size] * size + prompt_end % size])
        return offsets

    def next_token(self, seed: int, offset: int) -> int:
        reply, ends = self._scripts.replies[seed], self._ends[seed]
        index = min(bisect_right(ends, offset), len(reply) - 1)  # a wrong draft can run past the end
        piece, num_left = self._scripts.pieces[reply[index]], ends[index] - offset
        if not 0 < num_left < len(piece):
            return reply[index]
        rest = piece[-num_left:]
        return next(self._token_ids[rest[:n]] for n in range(num_left, 0, -1) if rest[:n] in self._token_ids)


class ScriptedPicks:
    """Reads each of a step's real picks, for its cost and its errors, and puts the script's token in its place."""

    def __init__(self, picks: Picks, batch: Batch, offsets: list[int], model: ScriptedModel) -> None:
        self._picks, self._points, self._offsets, self._model = picks, batch.sample_points, offsets, model

    def __getitem__(self, index: int) -> Pick:
        point, logprobs = self._points[index], self._picks[index].logprobs
        if point.forced_id is not None:
            return Pick(point.forced_id, logprobs)
        return Pick(self._model.next_token(point.sampling.seed, self._offsets[index]), logprobs)
