from dataclasses import replace

import numpy as np
import pytest

from decoding.batch import SamplePoint
from decoding.model.eager.sampler import HostPicks
from decoding.sampling import Sampling

CHANCES = np.array([0.05, 0.4, 0.15, 0.3, 0.1], np.float32)


class Without:
    def __init__(self, token_id):
        self._token_id = token_id

    def allows(self, token_id):
        return token_id != self._token_id

    def mask(self):
        return bytes([0xFF ^ 1 << self._token_id])


def pick(sampling, reply_index=0, **fields):
    return HostPicks(np.log(CHANCES)[None], [SamplePoint(0, sampling, reply_index, **fields)])[0].token_id


@pytest.mark.parametrize(
    ("sampling", "allowed", "weights"),
    [
        (Sampling(), None, CHANCES),
        (Sampling(temperature=0.5), None, CHANCES**2),
        (Sampling(temperature=1e-30), None, [0, 1, 0, 0, 0]),
        (Sampling(temperature=1e-300), None, [0, 1, 0, 0, 0]),
        (Sampling(top_k=2), None, [0, 0.4, 0, 0.3, 0]),
        (Sampling(top_p=0.8), None, [0, 0.4, 0.15, 0.3, 0]),
        (Sampling(top_p=0), None, [0, 1, 0, 0, 0]),
        (Sampling(min_p=0.2), None, [0, 0.4, 0.15, 0.3, 0.1]),
        (Sampling(logit_bias={0: np.log(4), 1: -100}), None, [0.2, 0, 0.15, 0.3, 0.1]),
        (Sampling(top_k=2), Without(1), [0, 0, 0.15, 0.3, 0]),
        (Sampling(temperature=0, logit_bias={1: 100}), Without(1), [0, 0, 0, 1, 0]),
    ],
)
def test_draws_follow_the_distribution_over_seeds_and_positions(sampling, allowed, weights):
    picks = [pick(replace(sampling, seed=seed), index, allowed=allowed) for seed in range(50) for index in range(50)]
    shares, expected = np.bincount(picks, minlength=5) / len(picks), np.array(weights) / np.sum(weights)
    assert shares == pytest.approx(expected, abs=0.03)
    assert not shares[expected == 0].any()


def test_frequency_and_presence_count_the_reply_but_not_the_prompt():
    # Token 1 leads token 3 by 0.29.
    frequency, presence = Sampling(0, frequency_penalty=0.2), Sampling(0, presence_penalty=0.2)
    assert pick(frequency, 1, context_ids=[1, 1, 1]) == 1
    assert pick(frequency, 2, context_ids=[1, 1, 1]) == 3
    assert pick(presence, 3, context_ids=[1, 1, 1]) == 1
    assert pick(replace(presence, presence_penalty=0.3), 1, context_ids=[0, 1]) == 3
