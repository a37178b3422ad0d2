"""Reads the values of flags. Each function is an argparse `type`."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from pydantic_core import from_json

# As in vLLM: k is 1000, and K is 1024.
_UNITS = {"": 1} | {
    letter: base**power
    for letters, base in (("kmgt", 1000), ("KMGT", 1024))
    for power, letter in enumerate(letters, start=1)
}


def whole(low: int, high: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not re.fullmatch(r"-?[0-9]{1,20}", text) or not low <= int(text) <= high:
            raise ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return read


def real(low: float, high: float) -> Callable[[str], float]:
    def read(text: str) -> float:
        if not re.fullmatch(r"-?([0-9]+\.?[0-9]*|\.[0-9]+)(e-?[0-9]+)?", text) or not low <= float(text) <= high:
            raise ArgumentTypeError(f"{text!r} is not a number from {low} to {high}")
        return float(text)

    return read


def size(low: int = 1) -> Callable[[str], int]:
    def read(text: str) -> int:
        match = re.fullmatch(r"([0-9]{1,20})|([0-9]{1,20}(?:\.[0-9]+)?)([kmgtKMGT])", text)
        if not match or (number := int(Decimal(match[1] or match[2]) * _UNITS[match[3] or ""])) < low:
            raise ArgumentTypeError(f"{text!r} is not a whole number of {low} or more, such as 4096, 32k or 2G")
        return number

    return read


# Takes no unit, as 5m would be read as five million.
seconds = whole(1, 10**9)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise ArgumentTypeError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ArgumentTypeError(f"{text!r} is not a JSON object")
    return value


# What `RequestDefaults` can hold of a request's fields, within the bounds that a request has.
GENERATION_FIELDS: dict[str, Callable[[str], float]] = {
    "temperature": real(0, 2),
    "top_p": real(0, 1),
    "top_k": whole(-1, 10**9),
    "min_p": real(0, 1),
    "frequency_penalty": real(-2, 2),
    "presence_penalty": real(-2, 2),
    "repetition_penalty": real(0.01, 100),
    "max_tokens": size(),
}


def generation_config(text: str) -> dict[str, float]:
    """From the names of a generation_config.json to those of `GENERATION_FIELDS`."""
    config = {}
    for key, value in json_object(text).items():
        name = "max_tokens" if key == "max_new_tokens" else key
        if name not in GENERATION_FIELDS:
            raise ArgumentTypeError(f"{key!r} is not one of {', '.join(GENERATION_FIELDS)}, max_new_tokens")
        try:
            config[name] = GENERATION_FIELDS[name](str(value))
        except ArgumentTypeError as error:
            raise ArgumentTypeError(f"{key}: {error}") from None
    return config
