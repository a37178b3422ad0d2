import contextlib
import gc
from types import SimpleNamespace

import pytest
import torch

from decoding.model.gpu import graphs, self_check
from decoding.model.gpu.host.shapes import StepShape
from decoding.model.gpu.kernels.attention import TritonAttention
from decoding.model.gpu.memory import GpuError, MemoryUse, check_card, eager_pool_bytes
from tests.decoding.model.gpu.support import gpu_runner, needs_gpu, on_device
from tests.models import tiny_model

GIB = 2**30
# Llama-3.1-8B on a card of 24 GiB.
USE = MemoryUse(total=24 * GIB, free=7 * GIB, weights=15 * GIB, steps=GIB)
TOKEN_BYTES = 2**17


@pytest.fixture(scope="module")
def model():
    return on_device(tiny_model(500))


def test_sound_kernels_pass_the_start_up_check(model):
    assert gpu_runner(model, 500, pool_bytes=10 * 16 * 256).num_pages == 10


@pytest.mark.parametrize("fault", [1.001, float("nan")])
def test_wrong_attention_stops_the_start(model, monkeypatch, fault):
    attend = TritonAttention.attend
    monkeypatch.setattr(TritonAttention, "attend", lambda *arguments: attend(*arguments) * fault)
    with pytest.raises(GpuError, match="attention is off"):
        gpu_runner(model, 500)


def test_a_wrong_draw_stops_the_start(model, monkeypatch):
    monkeypatch.setattr("decoding.model.gpu.host.sampler_inputs.noise_keys", lambda *_: (1, 2))
    with pytest.raises(GpuError, match="the sampler gives"):
        gpu_runner(model, 500)


def test_running_out_of_memory_at_start_names_the_remedy(model, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(self_check, "attention_error", run_out)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (0, 8 * GIB))
    with pytest.raises(GpuError, match=r"of 8\.00 GiB.*steps of 64 tokens\. Lower --max-num-batched-tokens"):
        gpu_runner(model, 500)


@pytest.mark.parametrize(
    ("utilization", "asked_bytes", "expected"),
    [(0.75, None, 2 * GIB), (1.0, None, 6.625 * GIB), (0.1, 3 * GIB, 3 * GIB)],
    ids=["the rest of the share", "never all that is free", "as asked"],
)
def test_the_pool_takes(utilization, asked_bytes, expected):
    assert USE.pool_bytes(utilization, asked_bytes, 1024, TOKEN_BYTES) == expected


@pytest.mark.parametrize(
    ("utilization", "asked_bytes", "min_tokens", "words"),
    [
        (0.75, None, 32768, r"leaves 2\.00 GiB, but a KV pool of 32768 tokens takes 4\.00 GiB\. Raise --gpu-memory"),
        (0.5, None, 1024, r"leaves 0\.00 GiB"),
        (1.0, None, 131072, "Free GPU memory, lower --max-model-len"),
        (0.9, 7 * GIB, 1024, r"was to take 7\.00 GiB\. Lower --kv-cache-memory-bytes"),
    ],
)
def test_a_pool_that_does_not_fit_gets_sizes_and_a_remedy(utilization, asked_bytes, min_tokens, words):
    with pytest.raises(GpuError, match=rf"of 24\.00 GiB, the weights take 15\.00 GiB and the steps 1\.00 GiB.*{words}"):
        USE.pool_bytes(utilization, asked_bytes, min_tokens, TOKEN_BYTES)


@pytest.mark.parametrize(
    ("capability", "words"),
    [((7, 5), "capability 7.5"), ((8, 6), r"take 16\.00 GiB, and 11\.00 GiB of 12\.00 GiB are free\. Use --dtype")],
)
def test_a_card_that_cannot_hold_or_run_the_weights_is_refused(monkeypatch, capability, words):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "The card")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (11 * GIB, 12 * GIB))
    large = SimpleNamespace(dtype=torch.float32, parameters=lambda: [torch.empty(4 * GIB, device="meta")])
    with pytest.raises(GpuError, match=words):
        check_card(large, torch.device("cuda"))


def test_a_recurrent_models_pool_keeps_to_its_share_and_leaves_room_for_steps(model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (7 * GIB, 8 * GIB))
    assert eager_pool_bytes(model, 0.5, None) == pytest.approx(3 * GIB, rel=0.001)
    with pytest.raises(GpuError, match="Lower --kv-cache-memory-bytes"):
        eager_pool_bytes(model, 0.5, 6 * GIB)


class FakeCuda:
    """Of `torch.cuda`, what capturing uses. `state` tells a forward pass how it is being run."""

    CUDAGraph = graph_pool_handle = object

    def __init__(self):
        self.state = "default"
        self.Stream = lambda: self
        self.stream = contextlib.nullcontext
        self.synchronize = self.empty_cache = lambda: None
        self.get_sync_debug_mode = lambda: self.state
        self.set_sync_debug_mode = lambda mode: setattr(self, "state", mode)

    @contextlib.contextmanager
    def graph(self, *_, **__):
        self.state = "capturing"
        try:
            yield
        finally:
            self.state = "default"


@pytest.mark.parametrize(("fails_in", "num_graphs"), [(None, 2), ("error", 1), ("capturing", 0)])
def test_graphs_are_captured_warm_and_only_for_steps_that_never_wait(monkeypatch, caplog, fails_in, num_graphs):
    cuda, shapes, warm = FakeCuda(), [StepShape(2, 2), StepShape(1, 1)], set()
    monkeypatch.setattr(graphs, "torch", SimpleNamespace(cuda=cuda, OutOfMemoryError=torch.OutOfMemoryError))

    def prepare(_):
        assert cuda.state == "default"

    def forward(shape):
        assert cuda.state == "default" or shape in warm
        warm.add(shape)
        if cuda.state == fails_in and shape == shapes[-1]:
            raise RuntimeError("called a synchronizing CUDA operation")

    captured = graphs.Graphs()
    captured.capture(shapes, prepare, forward)

    assert (list(captured.by_shape), cuda.state) == (shapes[:num_graphs], "default")
    assert ("CUDA graphs" in caplog.text) == bool(fails_in)


@needs_gpu
def test_the_process_takes_its_share_of_a_real_card():
    # Wide keys keep the pool's pages few.
    model = on_device(tiny_model(500, head_dim=128, num_attention_heads=8, num_key_value_heads=8).bfloat16())
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    runner = gpu_runner(model, 500, pool_bytes=None, memory_utilization=0.25)
    assert free - torch.cuda.mem_get_info()[0] == pytest.approx(total / 4, abs=GIB / 2)
    assert runner.work.graphs.by_shape
