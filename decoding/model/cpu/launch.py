"""Compiles kernels, and runs them on the threads that PyTorch already keeps.

Numba's own threads would be a second team, and each team spins while the other works.
"""

import ctypes
import hashlib
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from huggingface_hub.constants import HF_ASSETS_CACHE

# Numba notices a change only in a kernel's own file, not in those of its helpers.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
numba.config.CACHE_DIR = str(Path(HF_ASSETS_CACHE, "tooljig", hashlib.sha256(_SOURCES).hexdigest()[:16]))

# OpenMP's entry point, found through a library that links to it.
_run_on_all_threads = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_run_on_all_threads.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint]

helper: Any = numba.njit(error_model="numpy", forceinline=True)


def kernel(layout: str) -> Callable[[Any], Callable[..., None]]:
    """Every thread runs the function on one block of 8-byte arguments, given as `struct` codes.

    The block opens with two counters for `take_ticket`, and the number of threads.
    """
    packer = struct.Struct("qqq" + layout)

    def decorate(function: Any) -> Callable[..., None]:
        compiled = numba.cfunc("void(voidptr)", error_model="numpy", cache=True)(function)

        def launch(*arguments: float) -> None:
            num_threads = torch.get_num_threads()
            _run_on_all_threads(compiled.address, packer.pack(0, 0, num_threads, *arguments), num_threads, 0)

        return launch

    return decorate
