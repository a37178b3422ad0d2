"""Compiles the kernels for GPUs that are not there, and prints what each needs as JSON lines.

It runs the real launch code on meta tensors, so the signatures and options are the ones that a GPU gets.
A process of its own, because the interpreter and the compiler cannot share one.
"""

import json
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from decoding.batch import Batch, SamplePoint, Segment
from decoding.model.gpu.host.sampler_inputs import SamplerBuffers
from decoding.model.gpu.host.shapes import StepLimits
from decoding.model.gpu.host.staging import Staging
from decoding.model.gpu.host.step_inputs import StepInputs
from decoding.model.gpu.kernels.attention import TritonAttention
from decoding.model.gpu.kernels.operations import TritonOperations
from decoding.model.gpu.kernels.sampler import DeviceSampler
from decoding.model.layers.attention_hook import AttentionLayer
from decoding.model.layers.fused import HeadNorms
from decoding.sampling import Sampling

META = torch.device("meta")
LIMITS = StepLimits(128256, 4096)
# (heads, KV heads, head size, type, softcap)
ATTENTIONS = [
    (14, 2, 64, torch.float16, None),
    (32, 32, 96, torch.bfloat16, None),
    (32, 8, 128, torch.bfloat16, None),
    (16, 8, 256, torch.bfloat16, 50.0),
    (4, 2, 8, torch.float32, None),
]


def empty(*sizes, dtype=torch.bfloat16):
    return torch.empty(*sizes, dtype=dtype, device=META)


def launch_everything():
    inputs, shape = StepInputs(LIMITS, META), LIMITS.shape_for(16, 1)
    for num_heads, num_kv_heads, head_dim, dtype, softcap in ATTENTIONS:
        pool = empty(2, num_kv_heads, 64, head_dim, dtype=dtype)
        TritonAttention([pool], inputs.on_device(shape), shape.max_parts).attend(
            AttentionLayer(0, 0.1, 100, softcap),
            empty(16, num_heads, head_dim, dtype=dtype),
            empty(16, 2, num_kv_heads, head_dim, dtype=dtype),
        )
    operations = TritonOperations()
    operations.norm(empty(1, 16, 4096), empty(4096), 1e-5)
    operations.activate(empty(1, 16, 2 * 14336))
    for norms in (None, HeadNorms(empty(128), empty(128), 1e-6)):
        operations.prepare_heads(empty(16, 48, 128)[:, :40], 32, norms, (empty(1, 16, 128), empty(1, 16, 128)))
    buffers = SamplerBuffers(LIMITS, META)
    buffers.write(
        Batch([Segment([0], 0, [0])], [SamplePoint(0, Sampling(num_top_logprobs=1), 0, reports_overrule=True)])
    )
    DeviceSampler(LIMITS, torch.bfloat16, META).start(buffers)


def compile_only(function, grid):
    def launch(*arguments, **options):
        kernel = function.run(*arguments, grid=grid, warmup=True, **options)
        ptx = kernel.asm["ptx"]
        facts = {
            "name": kernel.name,
            "capability": kernel.metadata.target.arch,
            "shared_bytes": kernel.metadata.shared,
            "is_half": arguments[0].element_size() == 2,
            "has_matrix_instructions": "mma" in ptx,
            "has_rough_logarithm": "lg2.approx" in ptx,
        }
        print(json.dumps(facts))

    return launch


def pretend_to_have(capability):
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,  # kernels are kept by device
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )


if __name__ == "__main__":
    JITFunction.__getitem__ = compile_only
    Staging.download = lambda *_: None
    for argument in sys.argv[1:]:
        pretend_to_have(int(argument))
        launch_everything()
