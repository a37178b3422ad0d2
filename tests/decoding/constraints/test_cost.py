import pytest

from decoding.constraints.cost import regex_cost, schema_cost


@pytest.mark.parametrize(
    "pattern",
    [
        r"^\d{4}-\d{2}-\d{2}$",
        r"^[\w.+-]+@[\w-]+(\.[a-z]{2,63})+$",
        r"(?i)^[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}$",
        r"^(?=.*[A-Z])(?P<rest>.{8,4096})$",
        r"^[\p{L} '\]-]{1,50}$",
    ],
)
def test_usual_patterns_are_cheap(pattern):
    assert regex_cost(pattern).is_cheap
    assert schema_cost({"properties": {"pattern": {"type": "string", "pattern": pattern}}}).is_cheap


@pytest.mark.parametrize(
    "pattern",
    [
        "a{200000}",
        "(a{100}){100}",
        "a{100}?{100}",
        "(a{0,200}){0,200}",
        "((a{100})[)]){100}",
        "(?x)a{ 200000 }",
        "(?x)(a{100}) {100}",
        "a?" * 50_000,
        "a" + "{999999999}" * 40 + r"(?i)[\p{L}]",
        r"(?i)[\x00-\x{10ffff}]",
    ],
    ids=lambda pattern: pattern[:30],
)
def test_patterns_that_multiply_or_are_unusual_are_costly(pattern):
    assert not regex_cost(pattern).is_cheap
    assert not schema_cost({"items": {"pattern": pattern}}).is_cheap
    assert not schema_cost({"patternProperties": {pattern: True}}).is_cheap


def test_a_schema_that_forces_a_long_text_is_costly():
    pair = {f"d{i}": {"prefixItems": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(12)} | {"d12": {"const": 1}}
    for schema in (
        {"$ref": "#/$defs/d0", "$defs": pair},
        {"minItems": 100, "items": {"minItems": "100", "items": {"const": 1}}},
        {"minLength": 200_000, "pattern": "^a*$"},
        {"const": {"description": "a" * 5_000}},
        {"properties": {"$defs": {"enum": ["a" * 5_000]}}},
        {"properties": {"a" * 5_000: {}}},
    ):
        assert not schema_cost(schema).is_cheap


def test_a_cost_past_the_largest_float_is_infinite():
    doubling = {f"d{i + 1}": {"allOf": [{"$ref": f"#/$defs/d{i}"}] * 2} for i in range(1_100)}
    assert not schema_cost({"$defs": {"d0": {}} | doubling, "pattern": "a"}).is_cheap


def test_long_descriptions_many_options_and_recursion_are_cheap():
    node = {"properties": {"next": {"$ref": "#"}, "zone": {"enum": [f"Zone/{i}" for i in range(1_000)]}}}
    assert schema_cost(node | {"description": "a" * 200_000}).is_cheap
