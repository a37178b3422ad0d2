"""Speculative decoding without a draft model: n-gram guesses, checked by the grammar."""
