"""From a conversation to prompt token ids."""
