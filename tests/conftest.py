import pytest
import torch
from transformers import AutoTokenizer

from decoding.vocabulary import Vocabulary
from tests.models import GRANITE

# Tiny models gain nothing from threads, and on a busy machine their waiting slows each step tenfold.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tokenizer():
    return AutoTokenizer.from_pretrained(GRANITE)


@pytest.fixture(scope="session")
def vocabulary(tokenizer):
    return Vocabulary(tokenizer.backend_tokenizer, [tokenizer.eos_token_id], len(tokenizer))


@pytest.fixture(scope="session")
def few_tokens(tokenizer):
    return Vocabulary(tokenizer.backend_tokenizer, [tokenizer.eos_token_id], 500)
