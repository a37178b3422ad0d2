"""Compiles kernels, and runs them on the threads that PyTorch already keeps.

Numba's own threads would be a second OpenMP pool, and each pool busy-waits while the other works.
"""

import ctypes
import hashlib
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from huggingface_hub.constants import HF_ASSETS_CACHE

from decoding.model.cpu.intrinsics import call

# Numba's cache notices a change only in a kernel's own file, so the folder is named after all the sources.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
numba.config.CACHE_DIR = str(Path(HF_ASSETS_CACHE, "tooljig", hashlib.sha256(_SOURCES).hexdigest()[:16]))

# OpenMP's entry points, found through a library that links to it.
_openmp = ctypes.CDLL(torch._C.__file__)
_run_on_all_threads = _openmp.GOMP_parallel
_run_on_all_threads.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint]
_BARRIER_ADDRESS = ctypes.cast(_openmp.GOMP_barrier, ctypes.c_void_p).value

helper: Any = numba.njit(error_model="numpy", forceinline=True)
_compile = numba.cfunc("void(voidptr)", error_model="numpy", cache=True)


def kernel(layout: str) -> Callable[[Any], Callable[..., bytes]]:
    """Every thread runs the function on one block of 8-byte arguments, given as `struct` codes.

    The block starts with two counters for `take_ticket`, and the number of threads. Calling a kernel does not run it.
    It returns a launch record for `run`: the record's size, the function's address, and the block.
    """
    packer = struct.Struct("qqqqq" + layout)

    def decorate(function: Any) -> Callable[..., bytes]:
        compiled = _compile(function)
        return lambda *arguments: packer.pack(packer.size, compiled.address, 0, 0, torch.get_num_threads(), *arguments)

    return decorate


def run(launches: list[bytes]) -> None:
    """Runs the launches in order, with a barrier after each. All memory that they point to must still be alive."""
    program = b"".join([struct.pack("q", _BARRIER_ADDRESS), *launches, bytes(8)])
    _run_on_all_threads(_run_program.address, program, torch.get_num_threads(), 0)


@_compile
def _run_program(program: Any) -> None:
    words, at = numba.carray(program, 2**40, np.int64), 1
    while words[at]:
        call(words[at + 1], words.ctypes.data + 8 * (at + 2))
        call(words[0], 0)
        at += words[at] // 8
