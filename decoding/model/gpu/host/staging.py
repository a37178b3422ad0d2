"""A staging buffer for copies between host and GPU."""

import torch


class Staging:
    """32-bit words in pinned host memory, and as many on the device.

    Copies are only queued. The host may touch its side again once their step has been waited for.
    """

    def __init__(self, num_words: int, device: torch.device, on_device: torch.Tensor | None = None) -> None:
        """Two buffers may share their device side, as one stream runs their copies and kernels in order."""
        self._pinned = torch.zeros(num_words, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self.on_host = self._pinned.numpy()
        self.on_device = torch.zeros(num_words, dtype=torch.int32, device=device) if on_device is None else on_device

    def upload(self, num_words: int) -> None:
        self.on_device[:num_words].copy_(self._pinned[:num_words], non_blocking=True)

    def download(self, num_words: int) -> None:
        self._pinned[:num_words].copy_(self.on_device[:num_words], non_blocking=True)
