"""The host's share of a GPU step: padded shapes and the buffers to upload. Needs no Triton."""
