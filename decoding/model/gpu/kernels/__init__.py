"""The Triton kernels. Each is tested against the same operation in PyTorch."""
