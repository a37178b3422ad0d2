"""The mask may decide how a call is spelled, but not what it says."""

import functools
import json
import random
from dataclasses import replace

import pytest

from chat_templates.events import TokenScore, TokenTrace
from chat_templates.formats import FORMATS
from chat_templates.reply.check_error import ConflictError
from chat_templates.request import Message, PatternAnswer, Tool, ToolChoice
from tests.chat_templates.examples import (
    HERMES,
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
from tests.chat_templates.scripted import preparer_in_format, run_turn

FORMS = [pytest.param(f.name, form, id=f"{f.name}-{i}") for f in FORMATS.values() for i, form in enumerate(f.forms)]


@pytest.fixture
def speaking(tokenizer, vocabulary):
    return functools.partial(preparer_in_format, tokenizer, vocabulary)


OTHER_MEANINGS = [
    (SMALL, 2500, "maximum"),
    (INTEGER | {"minimum": 100}, 5, "minimum"),
    (INTEGER | {"minimum": 0}, -18, "minimum"),
    (INTEGER, 2.5, "type"),
    (INTEGER, "AB-12", "type"),
    (TEXT | {"maxLength": 17}, "/srv/data/backups/2024/old.tar", "maxLength"),
    (TEXT | {"minLength": 9}, "Go", "minLength"),
    (TEXT | {"format": "duration"}, "PT1.5S", "format"),
    (REGIONS, "eu-west-3", "enum"),
    (REGIONS, "us-1", "enum"),  # its token `-` is allowed, and only shorter than the forced `-east`
    ({"enum": ["O-", "O+"]}, "O", "enum"),
    ({"const": "only"}, "other", "const"),
    ({"type": "array", "items": INTEGER, "maxItems": 2}, [1, 2, 3], "maxItems"),
    ({"type": "array", "items": INTEGER, "minItems": 2}, [1], "minItems"),
    ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 1], "uniqueItems"),
    ({"type": "boolean"}, None, "type"),
]


@pytest.mark.parametrize(("schema", "wanted", "keyword"), OTHER_MEANINGS)
@pytest.mark.parametrize("temperature", [0, 1])
def test_another_meaning_is_never_bent(speaking, schema, wanted, keyword, temperature):
    request, own = asking(holding(v=schema)), HERMES.write([("go", {"v": wanted})])
    events, prompts = run_turn(speaking(), request, own, "I cannot.", sampling={"temperature": temperature, "seed": 1})
    assert (text_of(events), calls_of(events), events[-1].reason) == ("I cannot.", [], "stop")
    assert (outcomes(events), events[-1].conflicts[0].wanted) == ([("/v", keyword, "withdrawn")], wanted)
    assert own in prompts[1] and "The call was not run" in prompts[1]


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_every_call_format_notices_and_respells(speaking, name, form):
    request = asking(holding(v=REGIONS, n=SMALL, o=holding(v=SMALL)), tool_choice=REQUIRED, on_conflict="error")
    for wanted in ({"v": "eu-west-3"}, {"v": "us-east-1", "n": 2500}, {"v": "us-east-1", "o": {"v": 2500}}):
        with pytest.raises(ConflictError, match=r"wanted (\"eu-west-3\"|2500)"):
            run_turn(speaking(name), request, form.write([("go", wanted)]))
    with pytest.raises(ConflictError, match="no such tool"):
        run_turn(speaking(name), request, form.write([("get_date", {})]))
    valid = {"v": "eu-west-1", "n": 7}
    texts = [form.write([pair]) for pair in [("Go", valid), ("go", valid | {"v": "EU_WEST_1"}), ("go", valid)]]
    events, _ = run_turn(speaking(name), request, texts)
    assert (calls_of(events), outcomes(events)) == (
        [("go", valid)],
        [("", "name", "respelled"), ("/v", "enum", "respelled")],
    )


@pytest.mark.parametrize(
    ("schema", "wanted", "delivered", "is_listed"),
    [
        (REGIONS, '"EU West 1"', "eu-west-1", True),
        (INTEGER, '"314"', 314, True),
        (TEXT | {"pattern": "^[0-9]{5}$"}, "00501", "00501", False),
        (TEXT | {"format": "uri"}, '"https://a.example/my ü"', "https://a.example/my%20%C3%BC", True),
        (TEXT | {"format": "date-time"}, '"2027-03-14 10:00:00Z"', "2027-03-14T10:00:00Z", True),
        ({"type": "boolean"}, "True", True, False),
        (SMALL, "2500e-1", 250, False),
        ({"type": "number"}, "+.5", 0.5, False),
        (TEXT, '"a\nb \\d it\\\'s"', "a\nb \\d it's", False),
        (TEXT, "'single'", "single", False),
    ],
)
def test_the_same_meaning_is_respelled_without_a_second_turn(speaking, schema, wanted, delivered, is_listed):
    texts = [call(f'{{"v": {text}, "n": 1}}') for text in (wanted, json.dumps(delivered))]
    texts[1:1] = [texts[0].replace("a\nb", "a\\nb"), texts[0].replace("a\nb \\d", "a\\nb \\\\d")]
    events, prompts = run_turn(speaking(), asking(holding(v=schema, n=INTEGER)), texts)
    assert (calls_of(events), len(prompts)) == ([("go", {"v": delivered, "n": 1})], 1)
    assert [(c.outcome, c.delivered) for c in events[-1].conflicts] == [("respelled", delivered)] * is_listed


def test_a_spelling_that_fits_two_listed_values_is_a_conflict(speaking):
    request = asking(holding(v={"enum": ["MB", "Mb"]}), on_conflict="error")
    with pytest.raises(ConflictError, match="'enum' at /v"):
        run_turn(speaking(), request, call('{"v": "mb"}'))


@pytest.mark.parametrize(
    ("wanted", "delivered", "listed"),
    [
        ('{"v": 25}', {"v": 25, "city": "Oslo"}, [("/city", "required", "completed")]),
        ('{"v": 25, "town": "Oslo"}', {"v": 25, "city": "Oslo"}, [("/town", "additionalProperties", "respelled")]),
        ('{"v": 25, "City": "Oslo"}', {"v": 25, "city": "Oslo"}, [("/City", "properties", "respelled")]),
        ('{"v": 25, "at": null, "city": "Oslo"}', {"v": 25, "city": "Oslo"}, [("/at", "type", "dropped")]),
        ('{"v": 25, "v": 25, "city": "Oslo"}', {"v": 25, "city": "Oslo"}, []),
        (
            '{"v": 25, "at": "2027-03-14T10:00:00", "city": "Oslo"}',
            {"v": 25, "at": "2027-03-14T10:00:00Z", "city": "Oslo"},
            [("/at", "format", "completed")],
        ),
    ],
)
def test_the_mask_may_ask_for_what_is_missing(speaking, wanted, delivered, listed):
    schema = holding(("v", "city"), v=INTEGER, city=TEXT, at=TEXT | {"format": "date-time"})
    events, prompts = run_turn(speaking(), asking(schema), [call(wanted), call(json.dumps(delivered))])
    assert (calls_of(events), outcomes(events), len(prompts)) == ([("go", delivered)], listed, 1)


def test_a_strict_order_is_no_conflict(speaking):
    request = replace(asking({}), tools=(Tool("go", parameters=holding("ab", a=INTEGER, b=INTEGER), is_strict=True),))
    events, _ = run_turn(speaking(), request, [call('{"b": 2, "a": 1}'), call('{"a": 1, "b": 2}')])
    assert (calls_of(events), outcomes(events)) == ([("go", {"a": 1, "b": 2})], [])


@pytest.mark.parametrize("others", [{}, {"force": {"type": "boolean"}}])
def test_an_invented_argument_never_vanishes(speaking, others):
    texts = [call('{"v": "/a", "dry_run": true}'), call('{"v": "/a", "force": true}')]
    events, _ = run_turn(speaking(), asking(holding(v=TEXT, **others)), texts, call('{"v": "/a"}'))
    assert (calls_of(events), outcomes(events)) == ([], [("/dry_run", "additionalProperties", "withdrawn")])
    assert text_of(events).startswith("The call to go was not made. dry_run: ")


def test_force_and_patterns_let_the_mask_decide(speaking):
    texts = [call('{"v": "CHF"}'), call('{"v": "CNY"}')]
    events, _ = run_turn(speaking(), asking(holding(v={"enum": ["USD", "CNY"]}), on_conflict="force"), texts)
    assert (calls_of(events), outcomes(events)) == ([("go", {"v": "CNY"})], [])
    request = replace(answering({}), answer=PatternAnswer("choice", ("yes", "no")))
    assert text_of(run_turn(speaking(), request, ["never", "no"])[0]) == "no"


def test_a_tool_that_the_client_chose_is_no_conflict(speaking):
    request = asking(holding(v=INTEGER), tool_choice=ToolChoice("required", ("go",), is_parallel=False))
    events, _ = run_turn(speaking(), request, [call("{}", "get_time"), call('{"v": 1}')])
    assert (calls_of(events), outcomes(events)) == ([("go", {"v": 1})], [])


def test_an_indented_answer_takes_no_probe_and_ends_its_numbers(speaking):
    value = {"v": [1, 25], "o": {"name": "Ada"}}
    schema = holding("vo", v={"type": "array", "items": INTEGER}, o=holding((), name=TEXT, age=INTEGER))
    plain, indented = json.dumps(value), json.dumps(value, indent=2)
    cuts = [at for at in range(len(plain)) if plain[at] in ",{[]}"]
    # From any point of the plain text, the model would rather go on with indentation.
    texts = [
        plain[:at] + indented[[i for i, c in enumerate(indented) if c in ",{[]}"][n] - (plain[at] in "]}") * 3 :]
        for n, at in enumerate(cuts)
    ]
    events, _ = run_turn(speaking(), answering(schema), [*texts, plain])
    assert (json.loads(text_of(events)), outcomes(events)) == (value, [])


def test_an_answer_drops_an_extra_key_and_invents_none(speaking):
    schema = holding(v=INTEGER, age=INTEGER)
    events, _ = run_turn(speaking(), answering(schema), '{"v": 1, "notes": {"a": [1]}}')
    assert (text_of(events), outcomes(events)) == ('{"v": 1}', [("/notes", "additionalProperties", "dropped")])


@pytest.mark.parametrize(("schema", "wanted"), [(SMALL, "2500"), (REGIONS, '"eu-west-3"'), ({"enum": [4, 5]}, "48")])
def test_a_bare_answer_is_never_bent(speaking, schema, wanted):
    with pytest.raises(ConflictError, match=f"wanted {wanted}") as raised:
        run_turn(speaking(), answering(schema), wanted)
    assert raised.value.code == "json_validate_failed"


def test_logprobs_and_the_trace_follow_the_delivered_text(speaking):
    texts = [call('{"v": "EU_WEST_1"}'), call('{"v": "eu-west-1"}')]
    events, _ = run_turn(
        speaking(), asking(holding(v=REGIONS)), texts, sampling={"num_top_logprobs": 0}, is_traced=True
    )
    for kind in (TokenScore, TokenTrace):
        assert b"".join(event.token for event in events if isinstance(event, kind)).decode() == texts[1]
    (mark,) = [event for event in events if isinstance(event, TokenTrace) and event.kind == "conflict"]
    assert b"EU_WEST_1" in mark.wanted


@pytest.mark.slow
def test_outlines_notices_and_respells_too(speaking):
    request = answering(holding("vn", v=REGIONS, n=SMALL), on_conflict="error")
    preparer = speaking(grammar_engine="outlines")
    events, _ = run_turn(preparer, request, ['{"v": "EU_WEST_1", "n": 1}', '{"v": "eu-west-1", "n": 1}'])
    assert text_of(events) == '{"v": "eu-west-1", "n": 1}'
    for wanted in ('{"v": "eu-west-3", "n": 1}', '{"v": "eu-west-1", "n": 2500}'):
        with pytest.raises(ConflictError):
            run_turn(preparer, request, wanted)


@pytest.mark.parametrize("name", FORMATS)
def test_random_calls_arrive_as_they_were_meant_or_not_at_all(speaking, name):
    rng, form, num_delivered = random.Random(name), FORMATS[name].forms[0], 0
    schemas = [
        SMALL,
        REGIONS,
        TEXT | {"maxLength": 4},
        {"type": "array", "items": SMALL, "maxItems": 2},
        holding(v=SMALL),
    ]
    values = [[7, 1000, 1001, 25000], ["eu-west-1", "us-east-1", "us-east-12"], ["é", "abcd", "abcde"]]
    values += [[[], [1, 20], [1, 2, 3], [5000]], [{"v": 3}, {"v": 3000}, {"v": 3, "w": True}]]
    request = asking(
        holding((), **{f"k{i}": s for i, s in enumerate(schemas)}), tool_choice=REQUIRED, on_conflict="error"
    )
    for _ in range(12):
        wanted = {f"k{i}": rng.choice(values[i]) for i in rng.sample(range(len(values)), rng.randint(1, 2))}
        try:
            events, _ = run_turn(speaking(name), request, form.write([("go", wanted)]))
        except ConflictError as error:
            assert error.conflict.keyword in ("maximum", "enum", "maxLength", "maxItems", "additionalProperties")
        else:
            num_delivered += 1
            assert (calls_of(events), outcomes(events)) == ([("go", wanted)], [])
    assert 0 < num_delivered < 12


@pytest.mark.parametrize("wanted", ['{"v": 1 000}', '{"v": 1,000}', "1 000", "1,000"])
def test_a_number_is_not_cut_at_its_thousands(speaking, wanted):
    request = answering(holding(v=INTEGER) if "v" in wanted else INTEGER, on_conflict="error")
    with pytest.raises(ConflictError):
        run_turn(speaking(), request, [wanted, '{"v": 1}' if "v" in wanted else "1"])


def test_a_line_break_closes_one_container_and_no_more(speaking):
    schema = holding("o", o={"type": "array", "items": INTEGER}, more=INTEGER)
    texts = ['{"o": [1\n],\n"more": 2}', '{"o": [1], "more": 2}', '{"o": [1]}']
    bias = dict.fromkeys(speaking().vocabulary.encode("]}"), 20)
    events, _ = run_turn(speaking(), answering(schema), texts, sampling={"logit_bias": bias})
    assert json.loads(text_of(events)) == {"o": [1], "more": 2}


@pytest.mark.parametrize("ending", ["", "</tool_call>"])
@pytest.mark.parametrize("last", [5, "a", [1]])
def test_missing_brackets_after_a_whole_value_are_added(speaking, ending, last):
    value = {"v": {"w": last}}
    whole = call(json.dumps(value))
    texts = [whole[: whole.index("}}}")] + ending, whole.replace("}}}", "}"), whole]
    events, prompts = run_turn(speaking(), asking(holding(v=holding("w", w={}))), texts)
    assert (calls_of(events), outcomes(events), len(prompts)) == ([("go", value)], [], 1)


def test_a_string_that_the_model_breaks_off_is_neither_closed_nor_padded(speaking):
    with pytest.raises(ConflictError, match='wanted "/srv/da"'):
        run_turn(speaking(), answering(holding(v=TEXT), on_conflict="error"), '{"v": "/srv/da')


def test_a_long_value_out_of_strict_order_is_written_once(speaking):
    request = replace(asking({}), tools=(Tool("go", parameters=holding("ab", a=INTEGER, b=TEXT), is_strict=True),))
    texts = [call(json.dumps(value)) for value in ({"b": LONG_TEXT, "a": 1}, {"a": 1, "b": LONG_TEXT})]
    events, _ = run_turn(speaking(), request, texts)
    assert (calls_of(events), outcomes(events)) == ([("go", {"a": 1, "b": LONG_TEXT})], [])


def test_a_long_extra_key_of_an_answer_is_dropped(speaking):
    events, _ = run_turn(speaking(), answering(holding(v=INTEGER)), json.dumps({"v": 1, "why": LONG_TEXT}))
    assert (text_of(events), outcomes(events)) == ('{"v": 1}', [("/why", "additionalProperties", "dropped")])


@pytest.mark.parametrize("text", ["null", "1.50", '{"a": 1}', "[1]"])
def test_a_string_in_tags_stays_one_when_it_looks_typed(speaking, text):
    form, preparer = FORMATS["qwen-xml"].forms[0], speaking("qwen-xml")
    texts = [form.write([("go", value)]) for value in ({"s": text}, {"s": text, "v": 1})]
    events, _ = run_turn(preparer, asking(holding(s=TEXT, v=INTEGER)), texts)
    assert (calls_of(events), outcomes(events)) == ([("go", {"s": text, "v": 1})], [("/v", "required", "completed")])
    with pytest.raises(ConflictError, match="'maxLength' at /s"):
        run_turn(preparer, asking(holding((), s=TEXT | {"maxLength": 2}), on_conflict="error"), texts[0])


@pytest.mark.parametrize(
    ("schema", "texts"),
    [
        (INTEGER, ["42.", "42"]),
        (holding(v=INTEGER), ['{"v": 5.}', '{"v": 5}']),
        (holding(v=INTEGER, w=INTEGER), ['{"v": 1, // one\n "w": 2}', '{"v": 1, "w": 2}']),
    ],
)
def test_a_trailing_point_or_a_comment_is_loose_syntax(speaking, schema, texts):
    events, _ = run_turn(speaking(), answering(schema, on_conflict="error"), texts)
    assert (json.loads(text_of(events)), outcomes(events)) == (json.loads(texts[-1]), [])


def test_space_before_a_list_of_calls_is_no_tool_name(speaking):
    rest = '{"name": "go", "arguments": {"v": 1}}]'
    events, prompts = run_turn(
        speaking("mistral"), asking(holding(v=INTEGER)), [f"[TOOL_CALLS]{gap}{rest}" for gap in ("\t[", " [")]
    )
    assert (calls_of(events), len(prompts)) == ([("go", {"v": 1})], 1)


@pytest.mark.parametrize(
    ("schema", "wanted"),
    [({"type": "number", "minimum": 0}, "1e999"), (TEXT | {"pattern": "^a"}, '"\\ud800"'), (SMALL, "9" * 200)],
)
def test_odd_values_are_conflicts_and_no_crashes(speaking, schema, wanted):
    with pytest.raises(ConflictError) as raised:
        run_turn(speaking(), answering(holding(v=schema)), f'{{"v": {wanted}}}')
    assert str(raised.value).encode()


@pytest.mark.parametrize(
    ("schema", "own", "delivered", "outcome"),
    [
        ({"const": "only"}, "something made up by the model", "only", "completed"),
        (TEXT | {"minLength": 4}, "ab", "abcd", "completed"),
        ({"type": "array", "items": TEXT}, "Oslo", ["Oslo"], "respelled"),
        (holding(v=TEXT), "Oslo", {"v": "Oslo"}, "respelled"),
    ],
)
def test_the_mask_may_decide_what_takes_nothing_from_the_user(speaking, schema, own, delivered, outcome):
    request = asking(holding(v=schema), tool_choice=REQUIRED, on_conflict="error")
    events, _ = run_turn(speaking(), request, [call(json.dumps({"v": value})) for value in (own, delivered)])
    assert (calls_of(events), [c.outcome for c in events[-1].conflicts]) == ([("go", {"v": delivered})], [outcome])


@pytest.mark.parametrize(
    ("schema", "other"),
    [({"const": "USD"}, "USD"), (TEXT | {"minLength": 4}, "CHFX"), ({"type": "array", "items": TEXT}, ["USD"])],
)
def test_but_it_may_not_replace_or_pad_the_users_own_text(speaking, schema, other):
    request = asking(holding(v=schema), tool_choice=REQUIRED, on_conflict="error")
    request = replace(request, messages=(Message("user", "Pay in CHF."),))
    with pytest.raises(ConflictError, match='wanted "CHF"'):
        run_turn(speaking(), request, [call(json.dumps({"v": value})) for value in ("CHF", other)])


def test_a_repeated_flag_keeps_its_first_value_but_a_repeated_text_is_a_conflict(speaking):
    flag = {"type": "boolean"}
    request = asking(holding(v=flag, w=flag, to=TEXT), on_conflict="error")
    events, _ = run_turn(speaking(), request, [call('{"v": true, "v": false}'), call('{"v": true, "w": false}')])
    assert (calls_of(events), outcomes(events)) == (
        [("go", {"v": True, "w": False})],
        [("/v", "duplicate key", "dropped")],
    )
    with pytest.raises(ConflictError, match="comes twice"):
        run_turn(speaking(), request, call('{"v": true, "to": "Ann", "to": "Bob"}'))


def test_a_stray_quote_after_a_constant_loses_nothing(speaking):
    request = asking(holding("vn", v={"const": "["}, n=INTEGER), tool_choice=REQUIRED, on_conflict="error")
    events, _ = run_turn(speaking(), request, [call('{"v": "["", "n": 1}'), call('{"v": "[", "n": 1}')])
    assert calls_of(events) == [("go", {"v": "[", "n": 1})]
