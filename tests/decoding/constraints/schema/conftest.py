import functools

import pytest

from tests.decoding.constraints.schema.masks import Mask


@pytest.fixture
def mask(vocabulary):
    return functools.partial(Mask, vocabulary)
