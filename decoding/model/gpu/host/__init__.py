"""The host's work for a GPU step: padded shapes and the buffers to upload. Needs no Triton."""
