"""After a conflict the model is told, and what has been sent stays sent."""

import contextlib
import functools
import json
from dataclasses import replace

import pytest

from chat_templates.events import CallArguments, Conflict, Text
from chat_templates.reply.check_error import ConflictError
from chat_templates.reply.conflicts.given_texts import GivenTexts
from chat_templates.reply.conflicts.retry import is_bent
from chat_templates.request import JsonAnswer, Message
from tests.chat_templates.examples import (
    INTEGER,
    LONG_TEXT,
    REGIONS,
    REQUIRED,
    SMALL,
    TEXT,
    answering,
    asking,
    call,
    calls_of,
    holding,
    outcomes,
    text_of,
)
from tests.chat_templates.scripted import preparer_for, preparer_in_format, run_turn


@pytest.fixture
def speaking(tokenizer, vocabulary):
    return functools.partial(preparer_in_format, tokenizer, vocabulary)


def test_a_retry_may_correct_a_call_but_not_cut_it_short(speaking):
    request = asking(holding(v=TEXT | {"maxLength": 10}), tool_choice=REQUIRED)
    events, prompts = run_turn(speaking(), request, call('{"v": "New York City"}'), call('{"v": "NYC"}'))
    (conflict,) = events[-1].conflicts
    assert (calls_of(events), conflict.outcome, conflict.delivered) == ([("go", {"v": "NYC"})], "corrected", "NYC")
    assert events[-1].num_tokens > 2 * 18 and events[-1].num_added_prompt_tokens > 40 and len(prompts) == 2
    with pytest.raises(
        ConflictError, match=r"'go' failed its schema's 'maxLength' at /v.*wanted \"/srv/data/old\""
    ) as raised:
        run_turn(speaking(), request, call('{"v": "/srv/data/old"}'), call('{"v": "/srv/data"}'))
    assert (raised.value.code, [c.outcome for c in raised.value.conflicts]) == ("tool_call_failed", ["failed"])


def test_retries_are_bounded_and_count_against_the_token_limit(speaking):
    request, attempts = asking(holding(v=SMALL)), [call(f'{{"v": {n}}}') for n in range(2001, 2009)]
    events, prompts = run_turn(speaking(), request, *attempts)
    assert (len(prompts), len(events[-1].conflicts), calls_of(events)) == (3, 3, [])
    for max_tokens in range(14, 48, 3):
        events, _ = run_turn(speaking(), request, *attempts, max_tokens=max_tokens)
        assert events[-1].num_tokens <= max_tokens and events[-1].reason == "length" and not calls_of(events)


def test_what_has_gone_out_is_not_repeated(speaking):
    first, wrong, right = (call(f'{{"v": {n}}}') for n in (1, 2500, 900))
    events, _ = run_turn(speaking(), asking(holding(v=SMALL)), f"Sure.{first}\n{wrong}", f"Sure.{first}\n{right}")
    assert (text_of(events), calls_of(events)) == ("Sure.", [("go", {"v": 1}), ("go", {"v": 900})])
    assert (events[-1].reason, outcomes(events)) == ("calls", [("/v", "maximum", "corrected")])


@pytest.mark.parametrize("is_call", [False, True])
def test_a_stream_sends_no_value_that_may_be_taken_back(speaking, is_call):
    schema = holding(note=TEXT, n=INTEGER, v=REGIONS)
    request = asking(schema, streams_arguments=True) if is_call else answering(schema)
    opening = '{"note": "é, live text", "n": 5'
    wrong, right = ((call if is_call else str)(f'{opening}, "v": "{v}"}}') for v in ("us-1-east", "us-east-1"))
    sent = []
    with pytest.raises(ConflictError):
        run_turn(speaking(), request, wrong, events=sent)
    pieces = [event.text for event in sent if isinstance(event, Text | CallArguments)]
    assert "".join(pieces) == opening and len(pieces) > 3

    events, _ = run_turn(speaking(), request, wrong, right)
    value = calls_of(events)[0][1] if is_call else json.loads(text_of(events))
    assert (value, outcomes(events)) == (
        {"note": "é, live text", "n": 5, "v": "us-east-1"},
        [("/v", "enum", "corrected")],
    )


def test_a_retry_may_close_a_string_that_was_left_open(speaking):
    first = [call('{"v": "a \'b\'}'), call('{"v": "a \'b\'}').replace("}\n", "}\\n")]
    events, prompts = run_turn(speaking(), asking(holding(v=TEXT)), first, call('{"v": "a \'b\'"}'))
    assert (calls_of(events), outcomes(events)) == ([("go", {"v": "a 'b'"})], [("/v", "json", "corrected")])
    assert "the string is not closed" in prompts[1]


def test_a_retry_is_shown_all_of_a_long_call(speaking):
    own = call(json.dumps({"v": 2500, "body": LONG_TEXT}))
    _, prompts = run_turn(speaking(), asking(holding(v=SMALL, body=TEXT)), own, "No.")
    assert own in prompts[1]


def test_a_reply_that_is_cut_off_lists_its_conflicts(speaking):
    own = call(json.dumps({"v": 2500, "body": LONG_TEXT}))
    events, _ = run_turn(speaking(), asking(holding(v=SMALL, body=TEXT)), own, max_tokens=40)
    assert (events[-1].reason, events[-1].num_tokens, outcomes(events)) == ("length", 40, [("/v", "maximum", "failed")])
    texts = [json.dumps({"v": v, "body": LONG_TEXT}) for v in ("EU_WEST_1", "eu-west-1")]
    events, _ = run_turn(speaking(), answering(holding(v=REGIONS, body=TEXT)), texts, max_tokens=40)
    assert (text_of(events)[:18], outcomes(events)) == ('{"v": "eu-west-1",', [("/v", "enum", "respelled")])


def test_an_answer_keeps_its_repairs_and_its_room_across_a_retry(speaking):
    def answer(v, w):
        return json.dumps({"v": v, "body": LONG_TEXT, "w": w})

    first, right = [answer(v, "us-1-east") for v in ("EU_WEST_1", "eu-west-1")], answer("eu-west-1", "us-east-1")
    events, _ = run_turn(speaking(), answering(holding(v=REGIONS, body=TEXT, w=REGIONS)), first, right)
    assert (text_of(events), sorted(outcomes(events))) == (
        right,
        [("/v", "enum", "respelled"), ("/w", "enum", "corrected")],
    )


def test_an_eager_stream_can_retry_its_second_call(speaking):
    request = asking(holding(v=REGIONS, note=TEXT), streams_arguments=True)
    first, wrong, right = (call(f'{{"v": "{v}", "note": "a b c"}}') for v in ("eu-west-1", "us-1-east", "us-east-1"))
    events, _ = run_turn(speaking(), request, f"{first}\n{wrong}", f"{first}\n{right}")
    assert [arguments["v"] for _, arguments in calls_of(events)] == ["eu-west-1", "us-east-1"]


def test_a_retry_may_move_a_value_to_a_real_key(speaking):
    first = [call('{"v": 1, "town": "Oslo"}'), call('{"v": 1, "city": "Rome"}')]
    events, _ = run_turn(speaking(), asking(holding(v=INTEGER, city=TEXT)), first, call('{"v": 1, "city": "Oslo"}'))
    assert (calls_of(events), outcomes(events)) == (
        [("go", {"v": 1, "city": "Oslo"})],
        [("/town", "additionalProperties", "corrected")],
    )


def test_a_retry_may_not_drop_a_key_to_satisfy_its_object():
    wanted = {"v": 1, "dry_run": True}
    error = ConflictError(Conflict("go", "", "not", "", wanted, "failed"), wanted)
    given = GivenTexts(asking({}))
    assert is_bent(error, {"v": 1}, True, given) and not is_bent(error, wanted | {"v": 2}, True, given)


@pytest.mark.parametrize(
    ("schema", "wanted", "second", "is_correction"),
    [
        ({"enum": ["USD", "EUR"]}, "GBP", "USD", False),
        (SMALL, 2500, 1000, False),
        (TEXT | {"format": "duration"}, "PT1.5S", "PT2S", False),
        (TEXT | {"format": "date"}, "14/3/2027", "2027-03-14", True),
        (TEXT | {"maxLength": 10}, "A title of its own", "Own title", True),
    ],
)
def test_a_model_that_cannot_decline_may_not_swap_a_value(speaking, schema, wanted, second, is_correction):
    messages = (Message("user", "Take PT1.5S on 14/3/2027."),)
    request = replace(asking(holding(v=schema), tool_choice=REQUIRED), messages=messages)
    with contextlib.nullcontext() if is_correction else pytest.raises(ConflictError):
        events, _ = run_turn(speaking(), request, *(call(json.dumps({"v": value})) for value in (wanted, second)))
        assert calls_of(events) == [("go", {"v": second})]


def test_a_json_answer_may_take_the_place_of_a_call(speaking):
    request = asking(holding(v=SMALL), answer=JsonAnswer(holding(v=TEXT)))
    events, _ = run_turn(speaking(), request, call('{"v": 2500}'), '{"v": "Too much."}')
    assert (text_of(events), outcomes(events)) == ('{"v": "Too much."}', [("/v", "maximum", "withdrawn")])


def test_retries_share_the_thinking_budget(load):
    _, vocabulary, template = load("thinker")
    request = asking(holding(v=SMALL), thinking_budget=30, template_options={"opened": True})
    thoughts = [f"{'so ' * n}so\n</think>" for n in range(25)]
    attempts = [[thought + call(f'{{"v": {v}}}') for thought in reversed(thoughts)] for v in (2500, 900)]
    events, _ = run_turn(preparer_for(template, vocabulary), request, *attempts)
    assert 30 <= events[-1].num_reasoning_tokens < 45 and calls_of(events) == [("go", {"v": 900})], events
