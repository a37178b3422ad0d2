"""The final check, and the part of the text that it blames."""

import time

import pytest

from decoding.constraints.schema import Schema
from tests.decoding.constraints.schema.masks import obj

INT, STR = {"type": "integer"}, {"type": "string"}


@pytest.mark.parametrize(
    ("document", "marked", "path", "keyword"),
    [
        (obj({"é": STR, "n": INT}), '{"é": "✿", "n": «"x"»}', ("n",), "type"),
        (obj({"0": {"items": INT}}), '{"0": [1, «null»]}', ("0", 1), "type"),
        (obj({"o": obj({}, "a")}), '{"o": «{"b": 1}»}', ("o",), "required"),
        ({"uniqueItems": True}, '[{"a": 1, "b": 2}, true, 1, «{"b": 2, "a": 1.0}», 1]', (), "uniqueItems"),
        ({"maxItems": 1}, "[1, «[2]», 3]", (), "maxItems"),
        ({"maxProperties": 1}, '{"b": {"x": 1}, «"a"»: 2}', (), "maxProperties"),
        (obj({"a": INT}, additionalProperties=False), '{"a": 1, «"z"»: 2}', (), "additionalProperties"),
        ({"propertyNames": {"maxLength": 1}}, '{"a": 1, «"bb"»: 2}', (), "propertyNames"),
        ({"anyOf": [{"type": "null"}, {"uniqueItems": True, "type": "array"}]}, '["a", «"a"»]', (), "uniqueItems"),
        ({"format": "date"}, '«"2023-02-29"»', (), "format"),
        (True, r'{"a": 1, «"\u0061"»: "x"}', ("a",), "json"),
        (True, "[«1e999»]", (0,), "json"),
        (True, '{"a": «NaN»}', ("a",), "json"),
        (True, "«-Infinity»", (), "json"),
        (True, r'«"\ud800"»', (), "json"),
        (True, '{"é": 1«]»', (), "json"),
    ],
)
def test_a_violation_points_at_the_smallest_culprit(document, marked, path, keyword):
    before, rest = marked.split("«")
    culprit, after = rest.split("»")
    violation = Schema(document).check((before + culprit + after).encode())
    assert (violation.path, violation.keyword) == (path, keyword)
    assert violation.span == (len(before.encode()), len((before + culprit).encode()))


@pytest.mark.parametrize("text", [b"", b'"\xff"', b"[" * 5000 + b"]" * 5000, b"[" * 200 + b"]" * 200, b"1" * 5000])
def test_unreadable_text_fails(text):
    assert Schema(True).check(text).keyword == "json"


def test_the_check_reads_the_schema_as_written_not_as_closed():
    assert Schema(obj({"a": INT})).check(rb'{"a": 1, "z": ["\ud83c\udf31", "\\ud800"]}') is None


@pytest.mark.parametrize(
    ("document", "text"),
    [
        ({"pattern": "^(a+)+$"}, b'"' + b"a" * 5000 + b'!"'),
        ({"pattern": r"^(a|aa)+\1$"}, b'"' + b"a" * 5000 + b'!"'),
        (
            {"anyOf": [obj({"a": {"$ref": "#"}}), obj({"a": {"$ref": "#"}}, "a")]},
            b'{"a": ' * 16 + b"1" + b"}" * 16,
        ),
    ],
    ids=["nested-repeat", "backreference", "recursive-union"],
)
def test_no_schema_stalls_the_check(document, text):
    schema, start = Schema(document), time.process_time()
    assert schema.check(text) is not None
    assert time.process_time() - start < 1
