"""Plays a given reply through a turn's grammar and parser."""

import random
import re

from chat_templates.events import joined
from chat_templates.grammar.turn import GrammarCompiler
from chat_templates.reply.parser import TurnParser
from decoding.constraints.engines import writer_factory


def tokenize(reply, vocabulary, rng):
    token_ids = []
    for index, piece in enumerate(re.split("[«»]", reply)):
        if index % 2 and piece in vocabulary.control_ids:
            token_ids.append(vocabulary.control_ids[piece])
            continue
        cuts = sorted(rng.choices(range(len(piece) + 1), k=rng.randrange(6)))
        for start, stop in zip([0, *cuts], [*cuts, len(piece)], strict=True):
            token_ids += vocabulary.encode(piece[start:stop])
    return token_ids


def play(loaded, request, reply, seed=0, reason="stop"):
    """The reply's events, with neighbouring texts joined, or None if the grammar refuses it."""
    _, vocabulary, template = loaded
    thinking = template.render(request).thinking
    grammar = GrammarCompiler(template.calls, writer_factory("llguidance", vocabulary)).compile(request, thinking)
    parser = TurnParser(request, grammar, thinking, template.calls, vocabulary)
    matcher, events = grammar.matcher.copy(), []
    for token_id in tokenize(reply, vocabulary, random.Random(seed)):
        matcher.mask()  # raises where llguidance runs out of fuel
        if not matcher.allows(token_id):
            return None
        matcher.consume([token_id])
        events += parser.feed(token_id)
        if parser.ending:
            break
    if reason == "stop" and not (parser.ending or matcher.is_finished or matcher.allows(min(vocabulary.end_ids))):
        return None
    return joined(events + parser.finish(reason))
