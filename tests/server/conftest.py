import pytest

from tests.models import tiny_model
from tests.servers import serving


@pytest.fixture(scope="session")
def granite():
    """The default model, with default settings."""
    with serving() as server:
        yield server


@pytest.fixture(scope="session")
def random_model_folder(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("random-model")
    tiny_model(len(tokenizer) + 64, max_position_embeddings=4096).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def babbler(random_model_folder):
    """A model with random weights: whatever sense its replies make comes from the mask."""
    with serving(random_model_folder, "--on-conflict", "force", OMP_NUM_THREADS="1") as server:
        yield server
