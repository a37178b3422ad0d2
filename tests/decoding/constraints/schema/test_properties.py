"""Seeded comparisons of the mask with Python's jsonschema, which neither the mask nor the check uses."""

import json
import random
import re
from decimal import Decimal

import pytest
from jsonschema import Draft202012Validator

from decoding.constraints.schema.string_formats import FORMAT_PATTERNS
from tests.decoding.constraints.schema.generate import random_instance, random_tangled_schema, random_tool_schema

# Leap seconds, Punycode, an email's IPv6 address, and a fraction that a double may round away.
LEFT_TO_CHECK = re.compile(rb":60[.+-]|xn--|IPv6:|[0-9]{14}\.")


def assert_valid(masked, document, text):
    assert masked.schema.check(text) is None, (document, text)
    validator = Draft202012Validator(document, format_checker=Draft202012Validator.FORMAT_CHECKER)
    assert validator.is_valid(json.loads(text)), (document, text)


def test_walks_under_tool_schemas_end_and_are_valid(mask):
    for seed in range(150):
        rng = random.Random(seed)
        document = random_tool_schema(rng)
        masked = mask(document, arguments=True, ordered=seed % 3 == 0)
        assert not masked.schema.needs_check and not masked.schema.has_free_keys
        for _ in range(2):
            if not LEFT_TO_CHECK.search(text := masked.walk(rng, max_steps=2000)):
                assert_valid(masked, document, text)


def test_tangled_schemas_agree_with_jsonschema(mask):
    num_exact = 0
    for seed in range(400):
        rng = random.Random(seed)
        document = random_tangled_schema(rng)
        masked, validator = mask(document, closed=False), Draft202012Validator(document)
        is_exact = not masked.schema.needs_check
        num_exact += is_exact
        for value in (random_instance(rng) for _ in range(15)):
            if validator.is_valid(value):
                assert masked.allows(value), (document, value)
            elif is_exact:
                assert not masked.allows(value), (document, value)
        if masked.start and (text := masked.walk(rng, max_steps=60)):
            violation = masked.schema.check(text)
            if (
                is_exact
                and not LEFT_TO_CHECK.search(text)
                and not (violation and masked.schema.has_free_keys and "repeated" in violation.message)
            ):
                assert_valid(masked, document, text)
    assert num_exact > 280


def test_number_ranges_are_exact(mask):
    for seed in range(150):
        rng = random.Random(seed)
        scale = rng.choice([-6, -2, -1, 0, 0, 3, 11])
        low, high = sorted(float(f"{n}e{scale}") for n in rng.sample(range(-1200, 1200), 2))
        document = {"type": rng.choice(["number", "number", "integer"])}
        for names, bound in ((("minimum", "exclusiveMinimum"), low), (("maximum", "exclusiveMaximum"), high)):
            document |= {rng.choice(names): bound} if rng.random() < 0.8 else {}
        masked, validator = mask(document), Draft202012Validator(document)
        near = [Decimal(repr(x)) + Decimal(n).scaleb(scale - 1) for x in (low, high, 0.0) for n in (-11, -1, 0, 1, 10)]
        for number in near:
            if document["type"] == "integer":
                texts = [str(int(number))]
            else:
                texts = [f"{number:f}", f"{number:e}"] if number else ["0", "0.0"]
            for text in texts:
                assert masked.allows_text(text) == validator.is_valid(json.loads(text)), (document, text)
        for _ in range(3 if masked.start else 0):
            assert_valid(masked, document, masked.walk(rng))


def test_walks_under_multiples_are_valid(mask):
    for seed in range(120):
        rng = random.Random(seed)
        low = rng.randint(-90_000, 90_000) / rng.choice([1, 100])
        step = rng.choice([3, 60, 1000, 1.5, 0.25, 0.05, 0.01, 0.3])
        document = {"type": "number", "multipleOf": step, "exclusiveMinimum": low}
        masked = mask(document | {"maximum": low + rng.choice([1, 100, 10**6]) * step * 3})
        assert not masked.schema.needs_check
        for text in (masked.walk(rng) for _ in range(4)):
            assert masked.schema.check(text) is None, (document, text)


def test_rounding_cannot_reach_an_exclusive_bound(mask):
    masked = mask({"type": "number", "exclusiveMaximum": 1})
    assert masked.allows(0.9999999999999999) and not masked.allows_text("0.99999999999999999")


@pytest.mark.parametrize("name", FORMAT_PATTERNS)
def test_formats_admit_little_that_the_check_refuses(mask, name):
    masked, rng = mask({"type": "string", "format": name}), random.Random(0)
    texts = [text for _ in range(25) if (text := masked.walk(rng))]
    assert texts and not masked.schema.needs_check
    for text in texts:
        assert masked.schema.check(text) is None or name.startswith("idn-") or LEFT_TO_CHECK.search(text), text


def test_patterns_agree_with_python(mask):
    atoms = ["a", "b", ".", "[ab]", "[^a]", r"\d", '"', "(a|b1)", "(a|$)", "(^|b)", "(?=a)", "(?!.*b)", "^", "$", "|"]
    for seed in range(150):
        rng = random.Random(seed)
        parts = rng.choices(atoms, k=rng.randint(1, 5))
        pattern = "".join(p + (rng.choice(["", "*", "+", "?", "{2}"]) if p in atoms[:8] else "") for p in parts)
        masked = mask({"type": "string", "pattern": pattern})
        for text in ("".join(rng.choices('ab1"', k=rng.randint(0, 4))) for _ in range(25)):
            if re.search(pattern, text):
                assert masked.allows(text), (pattern, text)
            elif not masked.schema.needs_check:
                assert not masked.allows(text), (pattern, text)
