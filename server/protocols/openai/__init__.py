"""OpenAI's protocols: Chat Completions, Responses and Completions."""
