"""Speculative decoding's guesses and drafts, without a model."""

import pytest

from decoding.constraints.llguidance_engine.matcher import Matcher
from decoding.engine.drafts.drafter import draft
from decoding.engine.drafts.ngram_guesser import NgramGuesser
from decoding.engine.drafts.ngram_tables import NgramTables, count
from decoding.engine.drafts.step_cost import StepCost
from decoding.engine.sequence import Sequence
from decoding.job import Job
from decoding.sampling import Sampling

CALL = r'start: "{\"city\": \"" /[^"]+/ "\", \"unit\": \"" (%s) "\"}"'


class Replies:
    def __init__(self, vocabulary):
        self._vocabulary, self._tables = vocabulary, NgramTables(vocabulary)

    def start(self, prompt, reply="", grammar=None, **options):
        """A sequence that has written `reply`, and its guesser, which has learnt from that."""
        encode, matcher = self._vocabulary.encode, grammar and Matcher.compile(grammar, self._vocabulary)
        sequence = Sequence(0, Job(encode(prompt), 99, Sampling(), **options), matcher, self._vocabulary)
        guesser = NgramGuesser(self._tables, sequence)
        while rest := reply[len(self._text(sequence.token_ids[sequence.num_prompt_tokens :])) :]:
            guess = guesser.guess(guesser.context, sequence.matcher)
            advance = sequence.advance(sequence.matcher, encode(rest)[:1], len(sequence.token_ids))
            guesser.follow(guess, advance.token_ids)
            sequence.apply(advance, "sampled")
        guesser.learn()
        return sequence, guesser

    def draft(self, *arguments, max_tokens=48, step_cost=256, **options):
        return self._text(draft(*self.start(*arguments, **options), max_tokens, step_cost)[1])

    def _text(self, token_ids):
        return b"".join(self._vocabulary.token_bytes[token_id] for token_id in token_ids).decode()


@pytest.fixture
def replies(vocabulary):
    return Replies(vocabulary)


def test_a_draft_copies_from_the_end_of_a_long_prompt_as_far_as_its_budget_and_its_cost_allow(replies):
    prompt, reply = "word " * 20_000 + "Say: the quick brown fox jumps over the lazy dog", " the quick brown fox jumps"
    assert replies.draft(prompt, reply).startswith(" over the lazy")
    assert replies.draft(prompt, reply, max_tokens=2) == " over the"
    assert replies.draft(prompt, reply, step_cost=0.1) == ""


def test_a_call_is_drafted_from_the_question_earlier_replies_and_the_grammar(replies):
    grammar = CALL % '"celsius" | "kelvin"'
    for city in ("London", "Berlin", "Chicago", "Boston", "Texas", "Seattle", "Toronto", "Miami"):
        replies.start(f"How warm is it in {city} today?", f'{{"city": "{city}", "unit": "kelvin"}}', grammar)
    question = "How warm is it in Paris today?"
    assert replies.draft(question, '{"city": "', grammar).startswith('Paris", "unit": "')
    assert replies.draft(question, '{"city": "Paris",', grammar) == ' "'


def test_a_guess_is_one_that_the_grammar_allows(replies, vocabulary):
    for unit in ("kelvin", "kelvin", "kelvin", "celsius"):
        replies.start("Hello", f'{{"city": "Oslo", "unit": "{unit}"}}', CALL % '"celsius" | "kelvin"')
    for units, expected in (('"celsius" | "kelvin"', "kelvin"), ('"celsius" | "rankine"', "celsius")):
        sequence, guesser = replies.start("Hello", '{"city": "Oslo", "unit": "', CALL % units)
        assert guesser.guess(guesser.context, sequence.matcher).token_id == vocabulary.encode(expected)[0]


def test_replies_teach_only_their_own_cache_scope(replies):
    replies.start("Hello", "My secret is here", cache_scope="a")
    assert replies.draft("Hello", cache_scope="b") == ""
    assert replies.draft("Hello", cache_scope="a").startswith("My secret")


def test_counts_are_bounded_and_keep_what_is_frequent():
    counts = {}
    for token_id in [7, 7, *range(100, 200)]:
        count(counts, "context", token_id)
    assert len(counts["context"]) == 16 and counts["context"][7] == 2
    for context in range(20_000):
        count(counts, context, 1)
    assert len(counts) <= 8192 and 19_999 in counts


def test_a_steps_fixed_cost_is_learnt_from_its_times():
    cost = StepCost()
    for num_tokens in [1, 9, 30, 200] * 20:
        cost.record(num_tokens, 0.02 + num_tokens * 0.0005)
    assert cost.fixed_in_tokens == pytest.approx(40)
