"""Decides when the host prepares the next step while the device still runs this one (async scheduling).

A sequence with a draft in flight must sit that next step out, as nobody knows yet where it will stand. So under load,
such sequences form two batches that take turns. One without a draft is chained instead: the device feeds its pick
straight into the next step. Both have a price, which pays only if the host's work would keep the device waiting.
"""

import math

_DECAY = 0.9
# Below this share of a step, the host's time costs less than the drafts that chained sequences go without.
_NEGLIGIBLE = 0.08


class Overlap:
    def __init__(self) -> None:
        self._shortest_step_s = math.inf  # on the device: what one more step costs, however small it is
        self._host_s = 0.0  # this and the next are decaying sums over recent steps
        self._num_sequences = 1.0

    def record(self, num_sequences: int, host_s: float, device_s: float) -> None:
        self._shortest_step_s = min(self._shortest_step_s, device_s)
        self._host_s = self._host_s * _DECAY + host_s
        self._num_sequences = self._num_sequences * _DECAY + num_sequences

    def host_share(self, num_sequences: int) -> float:
        """The host's time for one step of this many sequences, over the device's for its shortest step."""
        return num_sequences * self._host_s / self._num_sequences / self._shortest_step_s

    def is_wanted(self, num_sequences: int) -> bool:
        return num_sequences > 1 and self.host_share(num_sequences) > _NEGLIGIBLE

    def pays(self, num_sequences: int, num_left_out: int) -> bool:
        """Whether the others gain more by not waiting for the host than those that are left out lose."""
        gain = (num_sequences - num_left_out) * self.host_share(num_sequences)
        return self.is_wanted(num_sequences) and gain > num_left_out

    def batch_size(self, num_sequences: int) -> int:
        """For a step on an idle device: half of the sequences, if two batches in turn pay."""
        half = -(-num_sequences // 2)
        return half if self.pays(num_sequences, half) else num_sequences
