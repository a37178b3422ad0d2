"""Shortens a conversation that overflows the context, for requests that ask for it."""

from chat_templates.request import ContextOverflowError, Message

# Of the context. The rest is room for the reply.
_TARGET_SHARE = 0.75
_CHARS_AROUND_MESSAGE = 16


def truncated(messages: tuple[Message, ...], overflow: ContextOverflowError) -> tuple[Message, ...]:
    """Drops the oldest turns, but no system message, the last user message, or a call apart from its results."""
    excess = sum(map(_size, messages)) * (1 - _TARGET_SHARE * overflow.max_tokens / overflow.num_tokens)
    last_user = max((at for at, message in enumerate(messages) if message.role == "user"), default=-1)
    turn_starts = {
        at
        for at, message in enumerate(messages)
        if message.role == "user" or (message.role == "assistant" and at > last_user)
    }
    last_start = max(turn_starts, default=0)
    kept: list[Message] = []
    for at, message in enumerate(messages):
        if at == last_start or (at in turn_starts and excess <= 0):
            return (*kept, *messages[at:])
        if message.role == "system" or at == last_user:
            kept.append(message)
        else:
            excess -= _size(message)
    return messages


def _size(message: Message) -> int:
    arguments = sum(len(call.arguments) for call in message.calls)
    return _CHARS_AROUND_MESSAGE + len(message.content) + len(message.reasoning) + arguments
