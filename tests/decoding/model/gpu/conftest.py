"""These tests download nothing. They run on the GPU where there is one, and else in Triton's interpreter."""

from importlib.util import find_spec

import pytest

from benchmarks.gpu.tokenizer import train_tokenizer, vocabulary_of

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]


@pytest.fixture(scope="session")
def small_vocabulary():
    return vocabulary_of(train_tokenizer(500))
