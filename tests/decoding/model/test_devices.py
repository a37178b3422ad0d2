from types import SimpleNamespace

import pytest
import torch

from decoding.batch import Batch, DeviceLostError, Segment
from decoding.model.devices import choose_device
from decoding.model.eager.runner import EagerRunner
from tests.models import prepared, tiny_model


def test_a_card_that_cannot_be_used_is_not_passed_over(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ValueError, match="update the driver, or use --device cpu"):
        choose_device("auto")
    assert choose_device("cpu").type == "cpu"


def test_a_spoiled_cuda_context_ends_the_engine_and_not_just_one_step(monkeypatch):
    def fault(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    runner = EagerRunner(prepared(tiny_model(500)), 500, 2**16)
    runner._device, runner.new_step = torch.device("cuda"), fault
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(synchronize=fault))
    with pytest.raises(DeviceLostError, match="illegal memory access"):
        runner.run(Batch([Segment([1], 0, [0])], []))
