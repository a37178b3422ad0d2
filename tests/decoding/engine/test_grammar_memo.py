import random

import pytest

from decoding.constraints.llguidance_engine.matcher import Matcher
from decoding.engine.grammar_memo import GrammarMemo

GRAMMAR = r"""
start: /[a-z ]{0,3}/ "{\"name\": \"" ("get_weather" | "get_time") "\", \"at\": " (/[0-9]{1,3}/ | "\"noon\"") "}"
"""


def allowed_ids(mask):
    bits = int.from_bytes(mask, "little")
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1


@pytest.mark.parametrize("max_bytes", [2**26, 300_000])
def test_a_memoized_matcher_answers_as_a_plain_one_does(vocabulary, max_bytes):
    rng, memo, start = random.Random(0), GrammarMemo(max_bytes), Matcher.compile(GRAMMAR, vocabulary)
    for _ in range(150):
        plain, memoized = start.copy(), memo.wrap("key", start.copy())
        while not plain.is_finished:
            mask, other_id = plain.mask(), rng.randrange(100)
            assert not memoized.is_finished
            if rng.random() < 0.4:  # or else it falls further behind
                assert (memoized.mask(), memoized.allows(other_id)) == (mask, plain.allows(other_id))
            picked = [rng.choice([i for i, _ in zip(allowed_ids(mask), range(2), strict=False)])]
            before, memoized = memoized, memoized.copy()
            plain.consume(picked)
            memoized.consume(picked)
            assert memoized.jump_forward() == plain.jump_forward()
            assert rng.random() < 0.8 or before.mask() == mask
        assert memoized.is_finished


def test_a_mask_is_built_again_only_under_another_key(vocabulary, monkeypatch):
    memo, start, built = GrammarMemo(), Matcher.compile(GRAMMAR, vocabulary), []
    monkeypatch.setattr(Matcher, "mask", lambda _: built.append(key) or b"")
    for key in "aaaaab":
        memo.wrap(key, start.copy()).mask()
    assert built == ["a", "a", "b"]
