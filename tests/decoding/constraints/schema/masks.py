"""Drives a schema's mask, for tests."""

import json

import numpy as np

from decoding.constraints.lark import LarkBuilder
from decoding.constraints.llguidance_engine.matcher import Matcher
from decoding.constraints.schema import Schema
from decoding.constraints.schema.notation import JSON

_CLOSERS = b'"]},'


def _bits(matcher):
    return np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little").view(bool)


class Mask:
    def __init__(self, vocabulary, document, notation=JSON, **options):
        self.vocabulary = vocabulary
        self.schema = Schema(document, notations=[notation], **options)
        self.start = None
        if self.schema.is_satisfiable:
            builder = LarkBuilder()
            self.start = Matcher.compile(builder.build(self.schema.add_to(builder, notation)), vocabulary)
        self._end_id = min(vocabulary.end_ids)

    def after(self, text):
        """The matcher after this text, or None if the mask forbids it."""
        matcher = self.start and self.start.copy()
        for token_id in self.vocabulary.encode(text):
            if not (matcher and matcher.allows(token_id)):
                return None
            matcher.consume([token_id])
        return matcher

    def allows_text(self, text):
        matcher = self.after(text)
        return matcher is not None and bool(_bits(matcher)[self._end_id])

    def allows(self, value):
        return self.allows_text(json.dumps(value, ensure_ascii=False))

    def forced_after(self, text):
        return b"".join(map(self.vocabulary.spell, self.after(text).jump_forward())).decode()

    def walk(self, rng, max_steps=300):
        """A random value under the mask, or None if it runs too long. A dead end raises."""
        matcher, text = self.start.copy(), b""
        closers = [self.vocabulary.encode(chr(byte))[0] for byte in _CLOSERS] + [self._end_id]
        for _ in range(max_steps):
            bits = _bits(matcher)
            # Granite's first 94 tokens are the printable ASCII characters: these reach every branch evenly.
            choices = [token_id for token_id in closers if bits[token_id]] if rng.random() < 0.35 else []
            if not choices and rng.random() < 0.85:
                choices = np.flatnonzero(bits[:94])
            token_id = int(rng.choice(choices if len(choices) else np.flatnonzero(bits)))
            if token_id == self._end_id:
                return text
            matcher.consume([token_id])
            text += self.vocabulary.spell(token_id)
        return None


def obj(properties, required=(), **keywords):
    return {"type": "object", "properties": properties, "required": list(required), **keywords}
