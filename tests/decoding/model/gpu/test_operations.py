import pytest
import torch

from decoding.model.gpu.kernels.operations import TritonOperations
from decoding.model.layers.fused import HeadNorms, Operations
from tests.decoding.model.gpu.support import DEVICE, HALF_TYPES

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, *HALF_TYPES])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def noise(dtype, *sizes):
    return torch.randn(*sizes).to(DEVICE, dtype)


def assert_close(result, expected):
    """The twins run in fp32, so only the result's own rounding may differ."""
    torch.testing.assert_close(result, expected.to(result.dtype))


@pytest.mark.parametrize(("num_rows", "width"), [(1, 32), (19, 96), (3, 3584)])
def test_norm(num_rows, width, dtype):
    x, weight = noise(dtype, 1, num_rows, width), noise(dtype, width)
    assert_close(TritonOperations().norm(x, weight, 0.1), Operations().norm(x.float(), weight.float(), 0.1))


@pytest.mark.parametrize(("num_rows", "width"), [(1, 24), (5, 1000)])
def test_activation(num_rows, width, dtype):
    gate_up = noise(dtype, 1, num_rows, 2 * width) * 5
    assert_close(TritonOperations().activate(gate_up), Operations().activate(gate_up.float()))


@pytest.mark.parametrize(
    ("head_dim", "has_norms", "has_angles"), [(128, False, True), (96, True, True), (8, True, False)]
)
def test_norms_and_rotation_of_heads(head_dim, has_norms, has_angles, dtype):
    heads, weights = noise(dtype, 5, 7, head_dim), noise(dtype, 2, head_dim)
    turns = noise(dtype, 1, 5, head_dim // 2).repeat(1, 1, 2)
    angles = (turns.cos(), turns.sin()) if has_angles else None
    expected = heads.to(torch.float32, copy=True)

    # The last head is a value, and must stay as it is.
    TritonOperations().prepare_heads(heads[:, :6], 4, HeadNorms(*weights, 0.1) if has_norms else None, angles)

    Operations().prepare_heads(expected[:, :6], 4, HeadNorms(*weights.float(), 0.1) if has_norms else None, angles)
    assert_close(heads, expected)
