"""The Triton kernels. Each has a PyTorch twin."""
