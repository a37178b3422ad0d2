"""What a step asks of the device, and in which order. Meta tensors hold no data, so any read of one raises."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import KernelInterface

from decoding.batch import Batch, SamplePoint, Segment
from decoding.model import gpu
from decoding.model.gpu.device_work import DeviceWork
from decoding.model.gpu.host.sampler_inputs import SamplerBuffers
from decoding.model.gpu.host.shapes import StepLimits
from decoding.model.gpu.host.staging import Staging
from decoding.model.gpu.host.step_inputs import StepInputs
from decoding.model.gpu.runner import GpuRunner
from decoding.model.layers.kv_cache import probe_layers
from decoding.sampling import Sampling
from tests.decoding.model.gpu.support import GRANITE_4, Only, gpu_runner, needs_gpu, on_device
from tests.models import prepared, tiny_model

META = torch.device("meta")
LIMITS = StepLimits(500, 1024, 64)
EVERYTHING = Sampling(0.7, 5, 0.9, 0.1, 0.1, 0.1, 1.1, {3: 1.0}, num_top_logprobs=2)


class Trace(TorchDispatchMode):
    """Lists kernel launches, copies and waits. `details` has all that a CUDA graph would hold of them."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.events, self.details = [], []
        monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: self._launcher(kernel, grid))
        monkeypatch.setattr(Staging, "download", lambda *_: self.events.append("download"))
        monkeypatch.setattr(DeviceWork, "wait", lambda _: self.events.append("wait for all"))
        monkeypatch.setattr(DeviceWork, "wait_for_step", lambda _: self.events.append("wait"))

    def mask(self):
        self.events.append("mask")
        return b"\xff"

    def _launcher(self, kernel, grid):
        def launch(*arguments, **options):
            self.events.append(kernel.fn.__name__)
            self.details.append((kernel.fn.__name__, grid, _described(arguments), options))

        return launch

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        has_host_input = any(isinstance(x, torch.Tensor) and x.is_cpu and x.ndim for x in arguments)
        if has_host_input and isinstance(result, torch.Tensor) and result.is_meta:
            is_queued = operation is torch.ops.aten.copy_.default and arguments[2:] == (True,)
            self.events.append("upload" if is_queued else "blocking upload")
        self.details.append((operation, _described(arguments)))
        return result


def _described(value):
    if isinstance(value, tuple | list):
        return [_described(item) for item in value]
    return (value.shape, value.stride(), value.storage_offset()) if isinstance(value, torch.Tensor) else value


def meta_runner(reference):
    inputs, layers = StepInputs(LIMITS, META), probe_layers(prepared(reference))
    work = DeviceWork(on_device(reference, META), layers, LIMITS, inputs, uses_graphs=False)
    work.set_pool(64)
    return GpuRunner(inputs, [SamplerBuffers(LIMITS, META) for _ in range(2)], work, 64), inputs


def run(runner, batch):
    runner.submit(batch)
    return runner.collect()


def busy_batch(allowed):
    segments = [Segment([1, 2, 3], 200, range(13)), Segment([4] * 9, 160, [*range(10), 20])]
    return Batch(segments, [SamplePoint(row, EVERYTHING, 1, allowed, [9], [1, 2]) for row in (2, 11)])


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "granitemoehybrid", "gemma2", "phi3"])
def test_a_step_reads_nothing_back_before_its_one_wait(model_type, monkeypatch):
    trace = Trace(monkeypatch)
    runner, _ = meta_runner(tiny_model(500, model_type, **GRANITE_4 if model_type == "granitemoehybrid" else {}))
    with trace:
        run(runner, busy_batch(trace))
    events = [event for event in trace.events if event not in ("_norm", "_prepare_heads", "_activate")]
    forward = ["_store", "_attend", "_merge"] * 2
    assert events == ["upload", *forward, "mask", "mask", "upload", "_pick", "_logprobs", "download", "wait"]


def test_a_chained_step_is_queued_behind_the_one_in_flight_and_leaves_its_pinned_inputs_alone(monkeypatch):
    trace, uploaded = Trace(monkeypatch), []
    runner, _ = meta_runner(tiny_model(500))
    monkeypatch.setattr(Staging, "upload", lambda staging, _: uploaded.append(staging))
    with trace:
        runner.submit(busy_batch(None))
        runner.submit(Batch([Segment([0], 203, range(13), pending_pick=0)], [SamplePoint(0, Sampling(0), 2)]))
        runner.collect()
        runner.collect()
    events = [event for event in trace.events if event in ("_merge", "_pick", "wait")]
    assert events == ["_merge", "_merge", "_pick", "_merge", "_merge", "_pick", "wait", "wait"]
    assert len(set(uploaded)) == 4 and uploaded[0].on_device is uploaded[2].on_device


def test_masks_that_may_be_skipped_are_not_built(monkeypatch):
    trace = Trace(monkeypatch)
    sample_points = [SamplePoint(row, Sampling(0), row, trace, may_skip_mask=row > 0) for row in range(4)]
    with trace:
        run(meta_runner(tiny_model(500))[0], Batch([Segment([1] * 4, 0, [0])], sample_points))
    assert trace.events.count("mask") == 1


def test_a_model_that_reads_back_is_noticed_and_the_step_still_waits(monkeypatch):
    trace = Trace(monkeypatch)
    runner, _ = meta_runner(tiny_model(500, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}))
    with trace, pytest.raises(RuntimeError, match="meta tensors"):
        run(runner, busy_batch(None))
    assert trace.events == ["upload", "wait for all"]


def test_steps_of_one_shape_launch_the_same_work_so_a_graph_can_replay_it(monkeypatch):
    trace = Trace(monkeypatch)
    runner, inputs = meta_runner(tiny_model(500))
    monkeypatch.setattr(inputs, "upload", lambda: None)  # it stays outside the graph
    recorded = []
    for batch in (busy_batch(None), Batch([Segment([7] * 16, 0, [5])], [])):
        shape, trace.details = inputs.write(batch), []
        with trace:
            runner.work.start_forward(shape)
        recorded.append(trace.details)
    assert recorded[0] == recorded[1] != []


@needs_gpu
def test_a_step_on_a_gpu_takes_no_memory_and_never_blocks_before_its_wait(monkeypatch):
    runner = gpu_runner(on_device(tiny_model(500)), 500)
    num_allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    monkeypatch.setattr(DeviceWork, "wait_for_step", lambda _: None)
    torch.cuda.set_sync_debug_mode("error")
    try:
        run(runner, busy_batch(Only([5], 500)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == num_allocations


def test_the_cpu_path_and_the_hosts_share_of_a_gpu_step_need_no_triton():
    program = """
import sys
sys.modules["triton"] = None
from decoding.batch import Batch, SamplePoint, Segment
from decoding.model.eager.runner import EagerRunner
from decoding.sampling import Sampling
from tests.models import prepared, tiny_model
batch = Batch([Segment([1, 2], 0, [0])], [SamplePoint(1, Sampling(logit_bias={7: 100}), 0)])
print(EagerRunner(prepared(tiny_model(50)), 50, 2**16).run(batch)[0].token_id)
import torch
from decoding.model.gpu.runner import SamplerBuffers, GpuRunner, StepInputs
from decoding.model.gpu.host.shapes import StepLimits
inputs, buffers = [kind(StepLimits(50, 64), torch.device("cpu")) for kind in (StepInputs, SamplerBuffers)]
buffers.write(batch)
print(inputs.write(batch).num_rows)
"""
    root = Path(gpu.__file__).parents[3]
    process = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert process.stdout.split() == ["7", "2"], process.stderr
