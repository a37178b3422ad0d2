"""The runner for NVIDIA GPUs: Triton kernels and CUDA graphs over static buffers."""
