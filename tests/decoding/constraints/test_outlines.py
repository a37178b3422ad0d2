"""Outlines' mask must reach every valid value, however a model spells it."""

import json
import re

import pytest

from decoding.constraints.constraint import GrammarError
from decoding.constraints.outlines_engine.build_index import build_index
from decoding.constraints.outlines_engine.schema_regex import schema_regex
from decoding.constraints.outlines_engine.writer import OutlinesWriter
from decoding.constraints.schema import Schema


@pytest.mark.parametrize(
    ("schema", "texts"),
    [
        ({"type": "integer"}, ["9400111899223197428490", "3.0", "1e6", "1.5E3"]),
        ({"type": "number", "minimum": 0}, ["47e-9", "1e300", "0.12345678901234567890123"]),
        ({"enum": [0.001, 0.0001, 2, "é"]}, ["1e-4", "0.0001", "2.0", '"é"', r'"\u00e9"']),
        ({"type": "string", "format": "date-time"}, ['"2024-01-02T03:04:05.6+02:00"']),
        ({"type": "string", "format": "email"}, ['"Info@xn--mnchen-3ya.de"']),
        ({"type": "string", "format": "duration"}, ['"PT1M"']),
        ({"type": "string", "pattern": "^a|b$"}, ['"ax"', '"xb"']),
        ({"type": ["string", "null"], "pattern": "[0-9]"}, ['"a1b"', "null"]),
        ({"type": "object", "properties": {}}, ["{}", '{"a": [1, {"b": null}], "c": "d"}']),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, ['{"a": 1e3, "b": 2}']),
        ({"type": "array"}, ['[1e3, "a", {"b": [true]}]']),
        ({"type": "array", "prefixItems": [{"type": "integer"}]}, ["[]", '[1, "a"]']),
        ({"allOf": [{"type": "integer"}, {"minimum": 1}]}, ["2"]),
        ({"description": "anything"}, ['{"a": [1]}', "7"]),
    ],
)
def test_valid_values_are_within_reach(schema, texts):
    root = {"type": "object", "properties": {"v": {"$ref": "#/$defs/v"}}, "required": ["v"], "$defs": {"v": schema}}
    regex = re.sub(r"\\x\{(\w+)\}", lambda found: re.escape(chr(int(found[1], 16))), schema_regex(root))
    for text in texts:
        assert Schema(root).check(f'{{"v": {text}}}'.encode()) is None
        assert re.fullmatch(regex, f'{{"v": {text}}}'), text
    assert not re.fullmatch(regex, '{"v": }')


def test_junk_that_an_older_draft_leaves_unchecked_is_skipped_or_refused():
    root = {"type": "object", "properties": {"a": {"type": "null"}}, "required": ["a"]}
    assert re.fullmatch(schema_regex(root | {"$defs": []}), '{"a": null}')
    junk = json.dumps(root | {"$defs": {"unused": {"type": "string", "pattern": 7}}})
    with pytest.raises(GrammarError):
        build_index("S", {}, {junk: "S"}, {b"a": [0]}, 1)


@pytest.mark.slow
def test_a_wildcard_does_not_match_the_end_token(vocabulary):
    writer = OutlinesWriter(vocabulary)
    matcher, end_id = writer.compile(writer.regex("[ -~\0]{6}")), min(vocabulary.end_ids)
    assert not matcher.allows(end_id)
    assert not matcher.mask()[end_id // 8] >> end_id % 8 & 1
    matcher.consume(vocabulary.encode("abcdef"))
    assert matcher.is_finished
