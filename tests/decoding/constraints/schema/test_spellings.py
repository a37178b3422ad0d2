"""Every valid value is within the mask's reach, in the ways that a model would write it."""

import json
import random
from decimal import Decimal

import pytest
from jsonschema import Draft202012Validator

from decoding.constraints.schema.notation import INDENTED_JSON, JSON, PYTHON, XML
from decoding.constraints.schema.string_formats import FORMAT_PATTERNS
from tests.decoding.constraints.schema.masks import obj

INT, NUM, STR = {"type": "integer"}, {"type": "number"}, {"type": "string"}
# How each notation writes the one argument v, around a number and around a string.
FRAMES = {
    JSON: '{{"v": {}}}',
    INDENTED_JSON: '{{\n  "v": {}\n}}',
    PYTHON: "v={})",
    XML: "<parameter=v>\n{}\n</parameter>\n</function>",
}
notations = pytest.mark.parametrize("notation", FRAMES, ids=["json", "indented", "python", "xml"])


def argument_mask(mask, document, notation):
    return mask(obj({"v": document}, "v"), arguments=True, notation=notation)


def with_exponent(number, num_whole_digits, rng):
    exponent = number.adjusted() + 1 - num_whole_digits
    written = rng.choice(["{:d}", "{:+d}", "{:+03d}"]).format(exponent)
    return f"{number.scaleb(-exponent).normalize():f}{rng.choice('eE')}{written}"


def spellings(number, rng):
    plain = f"{number:f}"
    padded = plain + ("00" if "." in plain else ".0")
    return [plain, padded, repr(float(number)), *(with_exponent(number, width, rng) for width in range(4))]


@notations
@pytest.mark.parametrize(
    ("document", "allowed", "forbidden"),
    [
        (NUM, "1e-300 6.022e23 1E5 -0.0 12345.6e-2 1.7976931348623157e+308 5e-324 0." + "3" * 99, "3e999 2e308 01"),
        (NUM | {"minimum": 0}, "47e-9 0 1e300 " + "9" * 400, "-1 -1e-9"),
        (NUM | {"exclusiveMinimum": 0, "maximum": 1}, "47e-9 1e-300 1.000 1e0 0." + "3" * 99, "0 0.0 47e-1 1.01"),
        (NUM | {"maximum": 2**63 - 1}, f"{2**63 - 1} 9.2e18", f"{2**63} 9.3e18"),
        (NUM | {"enum": [1e-3, 1e-4, 6.022e23]}, "1e-4 0.00010 100e-6 1.0E-03 6.022e23 6.022e+23", "1e-5 6.02e23"),
        (NUM | {"enum": [n / 1e7 for n in range(300)]}, "1e-07 0.0000001", "1e-08"),
        (NUM | {"multipleOf": 1e-9}, "47e-9 1.2345e-05 0.000000047 3", "47e-10 1.5e-9"),
        (NUM | {"multipleOf": 0.01}, "19.990 1e-2 1.5e3 " + "1" * 30, "19.991 1e-3"),
        (NUM | {"not": INT}, "0.30000000000000004 1e-07 2.50", "2 2.0 2e1"),
        (INT, "9400111899223197428490 3.0 1e6 1.5e6 25e3 6.022e23 -1E2 " + "7" * 400, "3.5 1e-1 1.2345e3"),
        (INT | {"minimum": 1, "maximum": 10**6}, "1e6 1000000.0 2.5e5", "2e6 1.1e6 0"),
        (INT | {"minimum": 10**40, "maximum": 1e308}, f"{10**40 + 1} 1e50", f"{10**39}"),
        (INT | {"enum": [3, 10**6, 2**53 + 1]}, f"3.0 1e6 1000000 {2**53 + 1}", f"4 1e5 {2**53 + 1}.0"),
        (INT | {"multipleOf": 500}, "1e6 1500.0 " + "5" * 30 + "00", "1e2 1250"),
        (INT | {"multipleOf": 7, "minimum": 0}, f"{7 * (10**30 + 1)}", f"{7 * 10**30 + 1} -7"),
    ],
)
def test_numbers_in_their_usual_spellings(mask, notation, document, allowed, forbidden):
    masked = argument_mask(mask, document, notation)
    assert not masked.schema.needs_check
    for text in allowed.split():
        assert masked.allows_text(FRAMES[notation].format(text)), text
        assert masked.schema.check(FRAMES[JSON].format(text).encode()) is None, text
    for text in forbidden.split():
        assert not masked.allows_text(FRAMES[notation].format(text)), text


@notations
def test_seeded_numbers_pass_the_mask_exactly_if_they_are_valid(mask, notation):
    for seed in range(60):
        rng = random.Random(f"{seed}{FRAMES[notation]}")
        scale = rng.choice([-290, -30, -9, -4, -2, 0, 3, 9, 20, 200])
        numbers = [
            Decimal(rng.choice([-1, 1, 1]) * rng.randint(1, 9999)).scaleb(scale - rng.randrange(4)) for _ in "abcde"
        ]
        low, high = sorted(map(float, numbers[:2]))
        bounds = {rng.choice(["minimum", "exclusiveMinimum"]): low, rng.choice(["maximum", "exclusiveMaximum"]): high}
        document = NUM | rng.choice([bounds, bounds, dict([rng.choice(list(bounds.items()))]), {"enum": [low, high]}])
        masked, validator = argument_mask(mask, document, notation), Draft202012Validator(document)
        for number in numbers:
            for text in spellings(number, rng):
                # Past 2**53, digits and a double differ. Listed integers take an exponent only if they are round.
                if (abs(number) > 2**53 and "e" not in text.lower()) or ("enum" in document and float(number) % 1 == 0):
                    continue
                is_allowed = masked.allows_text(FRAMES[notation].format(text))
                assert is_allowed == validator.is_valid(json.loads(text)), (document, text)


def test_seeded_multiples_pass_in_plain_digits_and_nothing_invalid_passes(mask):
    for seed in range(150):
        rng = random.Random(seed)
        step = Decimal(rng.choice(["1", "1", "0.01", "1e-9", "0.25", "500", "7", "0.3"]))
        first, last = sorted(rng.randint(-(10**n), 10**n) for n in rng.choices(range(1, 9), k=2))
        bounds = [("minimum", float(first * step)), ("maximum", float(last * step))]
        masked = mask(NUM | {"multipleOf": float(step)} | dict(rng.sample(bounds, rng.randrange(3))))
        for count in (first - 1, first, rng.randint(first, last), last, last + 1, first + Decimal("0.5"), 1000):
            for index, text in enumerate(spellings((count * step).normalize(), rng) if count else ["0"]):
                is_valid, is_allowed = masked.schema.check(text.encode()) is None, masked.allows_text(text)
                assert is_allowed == is_valid or (index and is_valid), (masked.schema.document, text)


def test_extreme_bounds_and_steps_keep_valid_numbers_in_reach(mask):
    sizes = [5e-324, 1e-300, 1e-20, 0.1 + 0.2, 0.5, 1, 3, 1000, 2**53 + 1, 2**63 - 1, 1.7976931348623157e308, 10**400]
    numbers = [0, *sizes, *(-size for size in sizes)]
    for seed in range(150):
        rng = random.Random(seed)
        names = rng.sample(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], rng.randrange(3))
        document = rng.choice([INT, NUM]) | {name: rng.choice(numbers) for name in names}
        document |= rng.choice([{}, {}, {"multipleOf": rng.choice(sizes)}, {"not": INT}, {"enum": numbers[:9]}])
        masked = mask(document)
        for number in numbers:
            if masked.schema.check(repr(number).encode()) is None:
                assert masked.allows(number) or masked.allows_text(f"{Decimal(repr(number)):f}"), (document, number)


@pytest.mark.parametrize(
    ("document", "prefixes"),
    [
        ({"minimum": 1, "maximum": 5}, "9 0 10 2.5 -"),
        ({"maximum": 1000}, "2500 1001 2.5 1e-"),
        ({"enum": [1, 25]}, "10 2.5 0"),
        ({"minimum": 0, "maximum": 100, "multipleOf": 5}, "13 2.5"),
        ({"$schema": "http://json-schema.org/draft-04/schema#"}, "3. 3e"),
    ],
)
def test_no_integer_begins_with_what_only_an_odd_exponent_could_rescue(mask, document, prefixes):
    masked = mask(INT | document)
    assert [prefix for prefix in prefixes.split() if masked.after(prefix)] == []


FORMAT_SAMPLES = {
    "date": ["0000-02-29", "2024-12-31"],
    "time": ["23:59:60Z", "15:59:60.5-08:00", "12:00:00.12345678901234567890z"],
    "date-time": ["1998-12-31T23:59:60Z", "2027-03-14t09:30:00.123456789012345+05:30"],
    "duration": ["P12345678901234D", "P1Y2M3DT4H5M6S", "P2W"],
    "email": ["info@xn--mnchen-3ya.de", r'"a b\"@"@c.de', "a.b+c@[1.2.3.4]", "a@[IPv6:::1]", "a@" + "bc." * 80 + "de"],
    "idn-email": ["é.x@münchen.de", '"é"@例え。テスト', "a@[1.2.3.4]"],
    "hostname": ["xn--mnchen-3ya.de", "a-b.1.c-d--e", "a" * 63],
    "idn-hostname": ["münchen.de", "例え.テスト", "xn--mnchen-3ya.de"],
    "ipv4": ["192.168.0.255"],
    "ipv6": ["::ffff:1.2.3.4", "1:2:3:4:5:6:7::", "fe80::A:1"],
    "uuid": ["123e4567-E89B-12d3-a456-426614174000"],
    "uri": ["http://u:p@[v1.a]:1234567/a%20b?c=/#d", "urn:a:b", "a://[::1]"],
    "uri-reference": ["//a/b?c", "../a#b", ""],
    "iri": ["http://é.de/😀?\ue000#ü"],
    "iri-reference": ["é/😀?\U000f0000"],
    "uri-template": ["/é'/{a%20b}{?c.d,e:12,f*}{=g}"],
    "json-pointer": ["/a~0b/~1/\n", ""],
    "relative-json-pointer": ["12345678901234567890/a", "0#"],
}


def mutated(text, rng):
    at = rng.randrange(len(text) + 1)
    piece = rng.choice([*'aAxXn069-.:/@%[]{}"\\~+_ \t\x7f\x85é😀', "", "", text[rng.randrange(at + 1) : at]])
    return text[:at] + piece + text[at + rng.randrange(2) :]


@pytest.mark.parametrize("name", FORMAT_PATTERNS)
def test_formats_admit_all_that_the_check_accepts(mask, name):
    masked, rng = mask(STR | {"format": name}), random.Random(0)
    valid = list(FORMAT_SAMPLES[name])
    assert all(masked.schema.check(json.dumps(text).encode()) is None for text in valid)
    for _ in range(300):
        if masked.schema.check(json.dumps(text := mutated(rng.choice(valid), rng)).encode()) is None:
            valid.append(text)
    assert [text for text in valid if not (masked.allows(text) and masked.allows_text(json.dumps(text)))] == []


@pytest.mark.parametrize("notation", [PYTHON, XML], ids=["python", "xml"])
def test_formats_are_reachable_in_other_notations(mask, notation):
    for name, samples in FORMAT_SAMPLES.items():
        masked = argument_mask(mask, STR | {"format": name}, notation)
        for text in samples:
            written = text if notation is XML else json.dumps(text, ensure_ascii=False)
            assert masked.allows_text(FRAMES[notation].format(written)), (name, text)


@pytest.mark.parametrize("pattern", [r"^\d$", r"^\D$", r"^\w$", r"^\W$", r"^\s$", r"^\S$", "^.$", r"^[^\w\s]$"])
def test_classes_mean_what_they_mean_to_the_check(mask, pattern):
    for masked in (mask(STR | {"pattern": pattern}), mask(STR | {"not": {"pattern": pattern}})):
        for text in ("a", "3", "٣", "é", "\r", "\x1c", "\x85", "\u2028", "\ufeff", "😀", "a\n"):
            assert masked.allows(text) == (masked.schema.check(json.dumps(text).encode()) is None), text


@notations
def test_a_tool_that_declares_no_properties_takes_any_arguments(mask, notation):
    text = FRAMES[notation].format(4)
    assert mask(obj({}), arguments=True, notation=notation).allows_text(text)
    assert not mask(obj({}, additionalProperties=False), arguments=True, notation=notation).allows_text(text)
