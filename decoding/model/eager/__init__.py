"""The runner for any model and device, on PyTorch's own operations."""
