"""The modules that replace or wrap transformers' own, on every device."""
