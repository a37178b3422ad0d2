"""Where a reply goes back to under `on_conflict: force`, and what it may write from there."""

import pytest

from chat_templates.reply.resampling import MAX_RESAMPLES, Resampler
from decoding.constraints.banned_texts import BannedTexts
from decoding.constraints.llguidance_engine.matcher import Matcher


@pytest.fixture
def resampling(vocabulary):
    def begin(grammar):
        start = Matcher.compile(f"start: {grammar}", vocabulary)
        resampler = Resampler(start, vocabulary)

        def fail(text, value, num_fixed=0):
            """The text that is kept, and whether the reply may go on from there with some other text."""
            token_ids = [vocabulary.encode(char)[0] for char in text]
            resumed = resampler.go_back(token_ids, num_fixed, (text.index(value), text.index(value) + len(value)))
            if resumed is None:
                return None
            num_kept, bans = resumed

            def allows(rest):
                inner = start.copy()
                inner.consume(token_ids[:num_kept])
                matcher = BannedTexts(inner, bans, vocabulary)
                for token_id in (vocabulary.encode(char)[0] for char in rest):
                    if not matcher.allows(token_id):
                        return False
                    matcher.consume([token_id])
                return True

            return text[:num_kept], allows

        return fail

    return begin


def test_only_the_failed_number_is_banned(resampling):
    kept, allows = resampling('"a=" /[0-9]+/ ";"')("a=1;", "1")
    assert (kept, allows("1;"), allows("12;"), allows("2;")) == ("a=", False, True, True)


def test_each_further_failure_bans_a_shorter_opening(resampling):
    fail = resampling('"a=" /<[a-z]+>/')
    _, allows = fail("a=<wxyz>", "<wxyz>")
    assert allows("<wxyzz>")
    _, allows = fail("a=<wxyzz>", "<wxyzz>")
    assert (allows("<wxyz>"), allows("<wxyq>"), allows("<wq>")) == (False, False, True)


def test_a_place_with_no_other_value_goes_further_back(resampling):
    kept, allows = resampling('"p=x" | "q=y"')("p=x", "x")
    assert (kept, allows("p"), allows("q=y")) == ("", False, True)


def test_nothing_that_was_sent_is_taken_back(resampling):
    assert resampling('"p=x" | "q=y"')("p=x", "x", num_fixed=1) is None
    assert resampling('"a=" /[0-9]+/ ";"')("a=12;", "12", num_fixed=3) is None


def test_the_tries_are_bounded(resampling):
    fail = resampling('/[a-z]/ "=" /[0-9]/ ";"')
    results = [fail(f"{letter}=1;", "1") for letter in "abcdefghijklmnopqrstuvwxyz"[: MAX_RESAMPLES + 1]]
    assert all(results[:-1]) and results[-1] is None
