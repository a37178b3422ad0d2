"""Tokenizes a rendered prompt in chunks, so that text which was in an earlier prompt is not tokenized again."""

import itertools
import re
from array import array
from typing import Any

from tokenizers.models import BPE

from chat_templates.prompt.cache import PromptCache
from chat_templates.prompt.escaping import Escaper
from chat_templates.request import ContextOverflowError
from decoding.vocabulary import Vocabulary

# In characters, at least. Long chunks make a known prefix cheap to look up. One that misses is cut into short ones,
# so that little of the known text before the new text is tokenized again.
_LONG_CHUNK, _SHORT_CHUNK = 2048, 128
_SLICE_LENGTH = 2**18
_BETWEEN_WORDS = r" (?<=[a-z] )(?=[a-z])"
_SPANS_WORDS = re.compile(rb"[a-z] ")
# Text on either side of a trial cut. It shows a tokenizer that strips, adds or joins anything at a text's ends.
_TRIAL_TEXTS = ("", "a", "The dog's 1234", " \n", "\n\n  ", '"}, ', "é世")


class PromptEncoder:
    """Gives the same ids as tokenizing the whole text, as it cuts only where the tokenizer does so itself."""

    def __init__(
        self, tokenizer: Any, vocabulary: Vocabulary, escaper: Escaper, cache: PromptCache, max_tokens: int
    ) -> None:
        self._vocabulary, self._escaper, self._cache, self._max_tokens = vocabulary, escaper, cache, max_tokens
        patterns = [f"(?:{escaper.control_names.pattern})"] if self._may_cut_before_controls() else []
        patterns += [_BETWEEN_WORDS] if self._may_cut_between_words(tokenizer) else []
        self._cuts = re.compile("|".join(patterns) or "(?!)")

    def encode(self, rendered: str, cache_scope: str) -> list[int]:
        def from_short_chunks(texts: list[str]) -> list[bytes]:
            self.refuse_if_huge(self._escaper.unescape("".join(texts)))
            groups = [self._chunks(text, _SHORT_CHUNK) for text in texts]
            encoded = iter(self._cache.get_all(cache_scope, [*itertools.chain(*groups)], self._tokenize))
            return [b"".join(itertools.islice(encoded, len(group))) for group in groups]

        encoded = self._cache.get_all(cache_scope, self._chunks(rendered, _LONG_CHUNK), from_short_chunks)
        return array("i", b"".join(encoded)).tolist()

    def refuse_if_huge(self, text: str) -> None:
        """Tokenizing takes hundreds of bytes for each token, so a long text is first counted in slices."""
        num_tokens = 0
        for start in range(0, len(text) - _SLICE_LENGTH, _SLICE_LENGTH):
            num_tokens += len(self._vocabulary.encode(text[start : start + _SLICE_LENGTH]))
            if num_tokens > 2 * self._max_tokens:  # a wide margin, as slices and unaliased markers overcount
                raise ContextOverflowError(max(num_tokens // 2, self._max_tokens), self._max_tokens, is_exact=False)

    def _chunks(self, text: str, length: int) -> list[str]:
        """Cuts are found from the start on, so texts with a common prefix have its chunks in common."""
        bounds = [0]
        while cut := self._cuts.search(text, bounds[-1] + length):
            bounds.append(cut.start())
        return [text[start:stop] for start, stop in itertools.pairwise([*bounds, len(text)])]

    def _tokenize(self, texts: list[str]) -> list[bytes]:
        """Ids are packed, at 4 bytes each instead of a list's 40."""
        batch = self._vocabulary.encode_batch([self._escaper.for_tokenizer(text) for text in texts])
        return [array("i", token_ids).tobytes() for token_ids in batch]

    def _may_cut_before_controls(self) -> bool:
        """A tokenizer splits at its added tokens first, but one of them may swallow the whitespace before it."""
        names = self._vocabulary.control_ids
        # Otherwise a search from the middle of a text could find a name inside another.
        are_apart = {name[0] for name in names}.isdisjoint("".join(name[1:] for name in names))
        trials = [(left, name + " a") for name in names for left in ("a", "a ")]
        trials += [(left, name + right) for name in list(names)[:1] for left in _TRIAL_TEXTS for right in _TRIAL_TEXTS]
        return bool(names) and are_apart and self._is_unchanged_by_cuts(trials)

    def _may_cut_between_words(self, tokenizer: Any) -> bool:
        """If no token has a space after a letter, no BPE merge crosses there. Trials cover the stages before BPE."""
        spellings = b"\n".join([*self._vocabulary.token_bytes, *map(str.encode, self._vocabulary.control_ids)])
        if not isinstance(tokenizer.backend_tokenizer.model, BPE) or _SPANS_WORDS.search(spellings):
            return False
        trials = [(f"{left}word", f" next{right}") for left in _TRIAL_TEXTS for right in _TRIAL_TEXTS]
        trials += [(added, " next") for added in tokenizer.get_added_vocab() if added[-1].islower()]
        return self._is_unchanged_by_cuts(trials)

    def _is_unchanged_by_cuts(self, trials: list[tuple[str, str]]) -> bool:
        encoded = self._tokenize([text for left, right in trials for text in (left, right, left + right)])
        return all(encoded[at] + encoded[at + 1] == encoded[at + 2] for at in range(0, len(encoded), 3))
