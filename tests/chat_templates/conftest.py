import copy
import functools

import pytest
from transformers import AutoTokenizer

from chat_templates.prompt.template import ChatTemplate
from decoding.vocabulary import Vocabulary
from tests.models import SMOLLM


@pytest.fixture(scope="session")
def load(tokenizer, vocabulary):
    """(tokenizer, vocabulary, template) for Granite, whose tags are tokens; SmolLM2, whose tags are text; or
    Granite's with a template that reasons."""

    @functools.cache
    def load(name):
        own_tokenizer, own_vocabulary = tokenizer, vocabulary
        if name == "smollm":
            own_tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
            own_vocabulary = Vocabulary(own_tokenizer.backend_tokenizer, [2], len(own_tokenizer))
        elif name == "thinker":
            own_tokenizer = copy.copy(tokenizer)
            own_tokenizer.chat_template += (
                "{% if opened %}<think>\n{% elif enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
            )
        return own_tokenizer, own_vocabulary, ChatTemplate(own_tokenizer, own_vocabulary, 8192, "hermes")

    return load
