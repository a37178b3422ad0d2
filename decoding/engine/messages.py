"""What crosses the socket between a front process and the engine's: MessagePack, each message behind its length.

No message depends on an earlier one, so the engine keeps nothing of a front but its jobs. A job's id, modulo the
number of fronts, is the index of its front.
"""

import struct
from typing import Generic, TypeVar

import msgspec

from decoding.engine.stats import EngineStats
from decoding.job import Output

Message = TypeVar("Message")

_LENGTH = struct.Struct("=Q")


class Submit(msgspec.Struct, array_like=True, tag=0):
    job_id: int
    job: msgspec.Raw  # decoded on its own, so that a malformed job fails alone


class Cancel(msgspec.Struct, array_like=True, tag=1):
    job_id: int


class StepReport(msgspec.Struct, array_like=True):
    """From the engine, once a step."""

    outputs: list[Output]
    stats: EngineStats
    number: int  # rises, so that fronts can tell whose figures are the newest


class MissingSourceError(Exception):
    """A job's constraint came without its source, and is not in the engine's cache. Send it again, whole."""


def encode(message: Submit | Cancel | StepReport) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


class MessageReader(Generic[Message]):
    def __init__(self, decoder: msgspec.msgpack.Decoder[Message]) -> None:
        self._decode = decoder.decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        """The messages that this data completes."""
        buffer, messages, start = self._buffer, [], 0
        buffer += data
        while (body := start + _LENGTH.size) <= len(buffer):
            if (stop := body + _LENGTH.unpack_from(buffer, start)[0]) > len(buffer):
                break
            messages.append(self._decode(buffer[body:stop]))
            start = stop
        del buffer[:start]
        return messages
