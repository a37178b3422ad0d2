import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from decoding.model import gpu
from tests.decoding.model.gpu.support import HAS_GPU

# For sm_80, the limit is that of its consumer relatives, sm_86 and sm_89.
MAX_SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


@pytest.mark.skipif(HAS_GPU, reason="the other tests compile for this GPU")
@pytest.mark.slow
def test_every_kernel_compiles_for_ampere_and_hopper_within_shared_memory():
    process = subprocess.run(
        [sys.executable, "-m", "tests.decoding.model.gpu.compile_kernels", *map(str, MAX_SHARED_BYTES)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(gpu.__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    kernels = [json.loads(line) for line in process.stdout.splitlines()]
    names = {"_store", "_attend", "_merge", "_norm", "_prepare_heads", "_activate", "_pick", "_logprobs", "_wanted"}
    assert {(k["name"], k["capability"]) for k in kernels} == {(n, c) for n in names for c in MAX_SHARED_BYTES}
    for kernel in kernels:
        assert kernel["shared_bytes"] <= MAX_SHARED_BYTES[kernel["capability"]], kernel
        assert kernel["has_matrix_instructions"] == (kernel["name"] == "_attend" and kernel["is_half"]), kernel
        # Draws hang on log(u) for u near 1, where the hardware's logarithm has few correct digits.
        assert not (kernel["name"] == "_pick" and kernel["has_rough_logarithm"])
