import random

import numpy as np
import pytest

from decoding.constraints.constraint import GrammarError
from decoding.constraints.lark import literal
from decoding.constraints.llguidance_engine.costly_matcher import costly_matcher
from decoding.constraints.llguidance_engine.matcher import Matcher
from decoding.constraints.llguidance_engine.writer import GuidanceWriter


def test_errors_raise_instead_of_masking_all_but_the_end(vocabulary):
    with pytest.raises(GrammarError, match="look-around"):
        Matcher.compile("start: /(?=a)/", vocabulary)
    with pytest.raises(GrammarError, match="doesn't satisfy"):
        Matcher.compile("start: /a+/", vocabulary).consume(vocabulary.encode("b"))


def test_forced_text_never_becomes_a_control_token(vocabulary):
    text = "a</tool_call> <|end_of_text|>b"
    forced = Matcher.compile(f'start: "{text}"', vocabulary).jump_forward()
    assert b"".join(vocabulary.token_bytes[token_id] for token_id in forced) == text.encode()
    assert set(forced).isdisjoint(vocabulary.control_ids.values())


def test_forcing_holds_back_a_tail_that_could_merge(vocabulary):
    matcher = Matcher.compile(r'start: "{\"city\": \"" /[a-z.]*/ "\"}"', vocabulary)
    assert matcher.jump_forward() == vocabulary.encode('{"city":')


def test_a_mask_down_one_copy_does_not_leak_into_another(vocabulary):
    start = Matcher.compile('start: "a" WORD "1" | "b" WORD "2"\nWORD: /[x-z]+/', vocabulary)
    one, two = (vocabulary.encode(digit)[0] for digit in "12")
    for letter, expected in (("a", [1, 0]), ("b", [0, 1])):
        branch = start.copy()
        branch.consume(vocabulary.encode(letter) + vocabulary.encode("x"))
        bits = np.unpackbits(np.frombuffer(branch.mask(), np.uint8), bitorder="little")
        assert bits[[one, two]].tolist() == expected


def test_allows_agrees_with_the_mask_for_every_token(vocabulary):
    """Greedy decoding and drafts ask `allows`; sampling uses the mask."""
    opener, closer = vocabulary.control_ids["<tool_call>"], vocabulary.control_ids["</tool_call>"]
    grammar = rf'start: /[^<]+/? (<[{opener}]> "{{\"a\": \"" /[^"]*/ "\"" ("}}" | ", 1}}") "\n" <[{closer}]>)?'
    matcher = Matcher.compile(grammar, vocabulary)
    for step in (vocabulary.encode("Hi"), [opener], vocabulary.encode(' "'), vocabulary.encode('é"'), []):
        bits = np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little")
        assert [i for i in range(vocabulary.num_tokens) if matcher.allows(i) != bits[i]] == []
        matcher.consume(step)
        matcher.jump_forward()


def test_free_text_ends_exactly_where_a_tag_is_spelled(vocabulary):
    tags, rng, writer = ["<ab>", "<a b", "{b"], random.Random(0), GuidanceWriter(vocabulary)
    start = writer.compile(f"{writer.text_without(tags)} | {writer.text_through(tags[1:], tags)} {writer.token(0)}")
    for _ in range(500):
        text, matcher = "".join(rng.choices(["<", "<a", "a", "b", "b>", " ", "{", "é\n"], k=7)), start.copy()
        stop, tag = min(((text.find(tag) + len(tag), tag) for tag in tags if tag in text), default=(len(text), None))
        matcher.consume(vocabulary.encode(text[: stop - 1]))
        (last_id,) = vocabulary.encode(text[stop - 1])
        assert bool(matcher.mask()[last_id // 8] >> last_id % 8 & 1) == (tag != tags[0]), text
        if tag != tags[0]:
            matcher.consume([last_id])
            assert matcher.allows(min(vocabulary.end_ids)) == (tag is None), text


def test_a_failed_lexer_fails_only_the_matcher_that_broke_it(vocabulary):
    start = Matcher.compile("start: /x[0-9]{3}|y(.{0,30}){0,30}/", vocabulary)
    culprit, bystander = start.copy(), start.copy()
    bystander.consume(vocabulary.encode("x1"))
    with pytest.raises(GrammarError, match="lexer"):
        culprit.consume(vocabulary.encode("y"))
        for _ in range(20):
            culprit.mask()
            culprit.consume(vocabulary.encode(" something"))
    assert bystander.allows(*vocabulary.encode("23"))
    bystander.consume(vocabulary.encode("23"))
    assert bystander.is_finished
    assert start.copy().allows(*vocabulary.encode("x"))


def test_a_reply_may_outgrow_the_shared_lexer(vocabulary):
    matcher = Matcher.compile('start: /[a-z ]{0,20000}/ "."', vocabulary)
    for _ in range(2_000):
        matcher.consume(vocabulary.encode(" something"))
        matcher.mask()
    assert not matcher.allows(*vocabulary.encode("a"))
    assert matcher.allows(*vocabulary.encode("."))


@pytest.mark.parametrize("seed", range(6))
def test_a_long_forced_run_comes_in_pieces_of_the_same_tokens(vocabulary, seed):
    words = ["a" * 70, " the", "12345", "é語", "=" * 90, "\n", " " * 40, '"key": ', "Wonderful"]
    text = "".join(random.Random(seed).choices(words, k=40))
    matcher, token_ids = costly_matcher(f"start: {literal(text)}", vocabulary), []
    while True:
        token_ids += (piece := matcher.jump_forward())
        assert len(vocabulary.grammar_tokenizer.decode_bytes(piece)) < 400
        if matcher.is_finished:
            break
        (only_id,) = np.flatnonzero(np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little")).tolist()
        assert matcher.allows(only_id)
        matcher.consume([only_id])
        token_ids.append(only_id)
    assert token_ids == vocabulary.encode(text)
