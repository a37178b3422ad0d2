"""Key order, closed objects, forced text, and the traps of llguidance's own JSON compiler."""

import copy
import itertools
import json
import random

import pytest

from decoding.constraints.lark import LarkBuilder
from decoding.constraints.llguidance_engine.matcher import Matcher
from decoding.constraints.schema import Schema
from tests.decoding.constraints.schema.masks import obj

INT, STR = {"type": "integer"}, {"type": "string"}


def test_keys_come_in_any_order_each_once(mask):
    masked = mask(obj({"in": obj({"a": INT, "b": INT, "c": INT}, "b")}))
    for size in range(5):
        for keys in itertools.product("abc", repeat=size):
            text = '{"in": {' + ", ".join(f'"{key}": 1' for key in keys) + "}}"
            assert masked.allows_text(text) == ("b" in keys and len(set(keys)) == size), text


def test_ordered_keys_follow_the_schema(mask):
    masked = mask(obj({"a": INT, "b": INT, "c": INT}, "b"), ordered=True)
    for size in range(4):
        for keys in itertools.permutations("abc", size):
            assert masked.allows(dict.fromkeys(keys, 1)) == ("b" in keys and list(keys) == sorted(keys))


def test_optional_keys_past_64_stay_free_and_are_checked(mask):
    names = [f"k{i}" for i in range(100)]
    masked = mask(obj(dict.fromkeys(names, INT), ["k99"]))
    assert masked.allows(dict.fromkeys(reversed(names), 1))
    assert not masked.allows({"k0": 1}) and not masked.allows_text('{"k0": 1, "k0": 1, "k99": 1}')
    assert masked.schema.needs_check and masked.allows_text('{"k98": 1, "k98": 1, "k99": 1}')


def test_required_keys_past_64_are_all_present(mask):
    names = [f"k{i}" for i in range(100)]
    masked = mask(obj(dict.fromkeys(names, INT), names))
    assert not masked.schema.needs_check
    assert masked.allows(dict.fromkeys(names[50:] + names[49::-1], 1))
    assert not masked.allows(dict.fromkeys(names[:-1], 1))


@pytest.mark.parametrize(
    ("document", "allowed", "forbidden"),
    [
        (obj({"a": INT}), {"a": 1}, {"z": 1}),
        (obj({"a": INT}, "b"), {"b": [1]}, {"b": 1, "z": 1}),
        ({"allOf": [obj({"a": INT}), obj({"b": INT})]}, {"b": 1, "a": 1}, {"z": 1}),
        ({"anyOf": [obj({"a": INT}, "a"), obj({"b": INT}, "b")]}, {"a": 1, "b": 1}, {"a": 1, "z": 1}),
        (obj({"a": INT}, patternProperties={"^x-": INT}), {"x-y": 1}, {"z": 1}),
        (obj({"map": obj({})}), {"map": {"z": 1}}, {"z": 1}),
        (obj({"a": INT}, additionalProperties=STR), {"z": "s", "a": 1}, {"z": 1}),
        (obj({}), {}, []),
        ({"additionalProperties": True}, {"z": 1}, "s"),
    ],
)
def test_arguments_admit_no_invented_keys(mask, document, allowed, forbidden):
    masked = mask(document, arguments=True)
    assert masked.allows(allowed) and not masked.allows(forbidden)


def test_closing_can_be_turned_off(mask):
    masked = mask(obj({"a": INT}), closed=False)
    assert masked.allows({"z": 1}) and masked.schema.has_free_keys
    assert not Schema(obj({"a": INT})).has_free_keys


def test_arguments_are_an_object():
    assert not Schema(STR, arguments=True).is_satisfiable
    assert Schema({}, arguments=True).check(b"[]").keyword == "type"


def test_an_escape_cannot_repeat_a_declared_key(mask):
    masked = mask(obj({"a": INT, "x/y": INT}, additionalProperties=True))
    assert masked.allows_text('{"a": 1, "ab": "x", "": 2}')
    for key in (r"\u0061", r"x\/y", "a"):
        assert not masked.allows_text(f'{{"{key}": "x"}}')


def test_strings_take_escapes_but_no_lone_surrogate_or_raw_newline(mask):
    masked = mask(STR)
    assert masked.allows_text(r'"é\n\"\\\/\u00E9\ud83c\udf31"')
    for text in (r'"\ud83c"', r'"\udf31\ud83c"', r'"\x41"', '"a\nb"'):
        assert not masked.allows_text(text)


def test_separators_are_fixed_whatever_the_schema_asks(mask):
    masked = mask(obj({"a": INT, "b": INT}) | {"x-guidance": {"whitespace_flexible": True}})
    assert masked.allows_text('{"a": 1, "b": 2}')
    for text in ('{"a":1}', '{ "a": 1}', '{"a": 1,"b": 2}', '{"a": 1,\n"b": 2}', '{"a": 1} '):
        assert not masked.allows_text(text)


def test_text_with_one_continuation_is_forced(mask):
    masked = mask(obj({"unit": {"enum": ["celsius", "kelvin"]}, "location": STR}, ["unit", "location"]))
    assert masked.forced_after('{"unit": "k').startswith('elvin", "location"')
    assert masked.forced_after('{"location": "Oslo", "unit": "c') == 'elsius"}'


@pytest.mark.parametrize("text", ["<tool_call>", '" | r1 /x/ %json {}\n', "\0\x7f\\", "\0" + "1\0", "<[5]>"])
def test_users_text_stays_text(mask, text):
    masked = mask(obj({text: {"const": text}}, [text]))
    assert masked.allows({text: text}) and not masked.allows({text: ""})


def test_schemas_with_the_same_definition_names_share_a_grammar(vocabulary):
    first, second = (Schema({"$ref": "#/$defs/T", "$defs": {"T": obj({"v": v}, "v")}}) for v in (INT, STR))
    builder = LarkBuilder()
    start = f'"1" {first.add_to(builder)} | "2" {second.add_to(builder)} | "3" {first.add_to(builder)}'
    compiled = Matcher.compile(builder.build(start), vocabulary)
    for text, is_valid in {'1{"v": 5': True, '2{"v": 5': False, '2{"v": "': True, '3{"v": 5': True}.items():
        matcher = compiled.copy()
        *head, last = vocabulary.encode(text)
        matcher.consume(head)
        assert matcher.allows(last) == is_valid


def test_the_document_is_not_changed():
    document = obj({"a": STR | {"nullable": True, "pattern": r"[\w-.]"}}) | {"$schema": "urn:mine"}
    before = copy.deepcopy(document)
    Schema(document)
    assert document == before


def respelled(text, rng):
    def escaped(char):
        digits = char.encode("utf-16-be").hex(" ", 2).split()
        return "".join(f"\\u{rng.choice([str.upper, str.lower])(unit)}" for unit in digits)

    return '"' + "".join(rng.choice([escaped(c), json.dumps(c, ensure_ascii=False)[1:-1]]) for c in text) + '"'


@pytest.mark.parametrize(
    "schema",
    [
        {"pattern": "^[^<>é]+$"},
        {"pattern": r"^\S{2,3}$", "maxLength": 2},
        {"pattern": "^[a-zà-ÿ😀-🙏]*$"},
        {"pattern": "^(?!.*[aé]).*$"},
        {"not": {"pattern": "[a/😀]"}},
    ],
)
def test_a_pattern_judges_characters_and_not_their_spelling(mask, schema):
    masked, rng = mask(STR | schema), random.Random(0)
    for _ in range(300):
        text = respelled("".join(rng.choices('ab</éãĀ北😀🌱"', k=rng.randrange(4))), rng)
        assert masked.allows_text(text) == (masked.schema.check(text.encode()) is None), text


def test_listed_texts_and_keys_may_be_escaped_and_excluded_ones_stay_out(mask):
    cities = mask(obj({"größe": {"enum": ["Zug", "Zürich 🌱"]}}, ["größe"]))
    assert cities.allows({"größe": "Zürich 🌱"}) and cities.allows_text(json.dumps({"größe": "Zürich 🌱"}))
    other, rng = mask(STR | {"not": {"enum": ["aé🌱", "a\x0b"]}}), random.Random(0)
    assert other.allows_text(json.dumps("aè🌱"))
    assert not any(other.allows_text(respelled(text, rng)) for text in ["aé🌱", "a\x0b"] * 50)
