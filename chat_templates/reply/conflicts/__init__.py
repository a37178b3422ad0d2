"""Keeps the mask from changing what a call means.

Where the mask overrules the model, `probe` lets the model write on without it, and `judge` decides what it meant.
The same meaning is respelled (`same_meaning`). For another meaning, `retry` tells the model and asks again.
"""
