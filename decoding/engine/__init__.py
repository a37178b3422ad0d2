"""Continuous batching: what each step computes, and what is kept of it."""
