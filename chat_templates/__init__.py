"""Conversations to token ids, tools to a grammar, and token ids back to turn events."""
