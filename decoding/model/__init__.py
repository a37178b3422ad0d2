"""Loads a model and runs its forward passes. No other package touches tensors."""
