"""Numba kernels for processors with AVX-512 BF16, where PyTorch's own reach about half of what the cores can do.

A token's result never depends on the other tokens of its step: every sum runs in one fixed order.
Importing the kernels' modules compiles them, or loads them from a cache.
"""

import sys

import torch


def has_kernels() -> bool:
    """With AMX, oneDNN multiplies several times as fast as these kernels could."""
    is_right_processor = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
    return is_right_processor and sys.platform == "linux"
