"""Tests and times the GPU path with random weights, and downloads nothing: `python -m benchmarks.gpu`."""
