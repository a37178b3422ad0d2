"""Runs a turn on the real engine, with a model that wants to write given texts."""

import functools

import numpy as np

from chat_templates.events import joined
from chat_templates.prompt.template import ChatTemplate
from chat_templates.reply.attempt import Setup
from chat_templates.reply.turn import Turn
from decoding.batch import StepResult
from decoding.engine.engine import EngineSettings
from decoding.model.eager.sampler import HostPicks
from decoding.model.settings import ModelSettings
from decoding.sampling import Sampling
from server.config.settings import ServiceSettings
from server.service.prepare import GenerationSettings, Preparer
from tests.models import steady_engine


class ScriptedModel:
    """It follows the first of its texts that the reply so far agrees with. After each conflict it has other texts."""

    page_size, num_pages, max_states, max_steps_in_flight = 4, 2048, None, 1

    def __init__(self, vocabulary, attempts):
        self._vocabulary = vocabulary
        self._attempts = attempts
        self._cache = {}  # a token id in place of each slot's keys and values
        self.prompts = []

    def submit(self, batch):
        self._rows = []
        for segment in batch.segments:
            slots = [(page_id, at) for page_id in segment.page_ids for at in range(self.page_size)]
            self._cache.update(zip(slots[segment.start :], segment.token_ids, strict=False))
            known = [self._cache[slot] for slot in slots[: segment.start + len(segment.token_ids)]]
            self._rows += [(known, stop + 1) for stop in range(segment.start, len(known))]
        self._points = batch.sample_points

    def collect(self):
        return StepResult(HostPicks(self, self._points), 1.0)

    def __getitem__(self, index):
        point, vocabulary = self._points[index], self._vocabulary
        known, stop = self._rows[point.row]
        start = stop - point.reply_index
        prompt, reply = (b"".join(map(vocabulary.spell, ids)) for ids in (known[:start], known[start:stop]))
        self.prompts += [prompt.decode()] * (prompt.decode() not in self.prompts)
        texts = self._attempts[min(len(self.prompts), len(self._attempts)) - 1]
        logits = np.zeros(vocabulary.num_tokens, np.float32)
        logits[vocabulary.encode("0")] = 20  # what a plain mask would bend a value with
        rests = [text.encode()[len(reply) :] for text in texts if text.encode().startswith(reply)]
        for rank, rest in reversed(list(enumerate(rests))):
            logits[vocabulary.grammar_tokenizer.tokenize_bytes(rest[:1])] = 50 - rank
            logits[self._first_token(rest)] = 100 - 15 * rank
        return logits

    def _first_token(self, text):
        vocabulary, marker = self._vocabulary, text.partition(b">")[0].decode(errors="replace") + ">"
        markers = [name for name in ("<tool_call>", "</tool_call>", "</think>") if name in vocabulary.control_ids]
        if marker in markers:
            return vocabulary.control_ids[marker]
        plain = text
        for name in markers:
            plain = plain.partition(name.encode())[0]
        return vocabulary.grammar_tokenizer.tokenize_bytes(plain)[0] if text else min(vocabulary.end_ids)


def preparer_for(template, vocabulary, grammar_engine="llguidance"):
    settings = ServiceSettings(ModelSettings("scripted"), grammar_engine=grammar_engine)
    return Preparer(template, vocabulary, Sampling(temperature=0), 8192, settings)


@functools.cache
def preparer_in_format(tokenizer, vocabulary, call_format="hermes", grammar_engine="llguidance"):
    return preparer_for(ChatTemplate(tokenizer, vocabulary, 8192, call_format), vocabulary, grammar_engine)


def run_turn(preparer, request, *attempts, events=None, **generation):
    """Each attempt is a text, or a list of texts. Returns the joined events and the prompts."""
    vocabulary, events = preparer.vocabulary, [] if events is None else events
    model = ScriptedModel(vocabulary, [[texts] if isinstance(texts, str) else texts for texts in attempts])
    engine = steady_engine(model, vocabulary, EngineSettings())
    prepared = preparer._prepare(request, GenerationSettings(**{"max_tokens": 400} | generation), "")
    setup = Setup(prepared.request, prepared.grammar, prepared.thinking, prepared.jobs[0])
    turn = Turn(setup, preparer.template.calls, vocabulary, preparer.prepare_retry)
    while not turn.has_ended:
        if turn.job is None:
            events += turn.resume()
            continue
        engine.add(0, turn.job)
        while turn.job is not None and not turn.has_ended:
            for output in engine.step():
                assert output.error is None, output.error
                if turn.job is not None and not turn.has_ended:
                    events += turn.read(output)
        engine.cancel(0)
        engine.step()
    return joined(events), model.prompts
