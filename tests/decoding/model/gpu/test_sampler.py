import random
from dataclasses import replace

import pytest
import torch

from decoding.batch import Batch, SamplePoint, Segment
from decoding.constraints.llguidance_engine.matcher import GrammarError
from decoding.model.eager.sampler import HostPicks
from decoding.model.gpu.host.sampler_inputs import SamplerBuffers
from decoding.model.gpu.host.shapes import StepLimits
from decoding.model.gpu.kernels import sampler as sampler_module
from decoding.model.gpu.kernels.sampler import DeviceSampler
from decoding.sampling import Sampling, SamplingError
from tests.decoding.model.gpu.support import DEVICE, HAS_GPU, Only

# More than one block of the kernel, and no multiple of a mask's word.
NUM_TOKENS = 128_003 if HAS_GPU else 4203
GREEDY = Sampling(temperature=0)


def random_logits(num_rows, dtype=torch.float32):
    return (torch.randn(num_rows, NUM_TOKENS, generator=torch.Generator().manual_seed(0)) * 4).to(dtype)


def both_picks(logits, sample_points, lengths=None):
    """The device's picks and the host's. Points belong to segments of these lengths, by default one each."""
    limits = StepLimits(NUM_TOKENS, 1, len(sample_points))
    sampler, buffers = DeviceSampler(limits, logits.dtype, DEVICE), SamplerBuffers(limits, DEVICE)
    segments = [Segment([0] * length, 0, []) for length in lengths or [1] * len(sample_points)]
    batch = Batch(segments, [replace(point, row=row) for row, point in enumerate(sample_points)])
    sampler.logits.copy_(logits)
    buffers.write(batch)
    sampler.start(buffers)
    if HAS_GPU:
        torch.cuda.synchronize()
    return buffers.read(batch), HostPicks(logits.float().numpy(), sample_points)


def assert_same_tokens(logits, sample_points, lengths=None):
    device, host = (
        [picks[i] for i in range(len(sample_points))] for picks in both_picks(logits, sample_points, lengths)
    )
    assert device == host
    return [pick.token_id for pick in device]


@pytest.mark.parametrize(
    "sampling",
    [
        GREEDY,
        Sampling(temperature=2),
        Sampling(temperature=1e-5),
        Sampling(temperature=2, top_k=3),
        Sampling(temperature=2, top_p=0.3),
        Sampling(temperature=2, top_p=0, top_k=2**40),
        Sampling(temperature=2, min_p=0.3),
        Sampling(temperature=3, top_k=12, top_p=0.6, min_p=0.1),
    ],
    ids=["greedy", "hot", "cold", "top_k", "top_p", "extremes", "min_p", "all"],
)
def test_draws_equal_the_hosts(sampling, monkeypatch):
    monkeypatch.setattr(sampler_module, "_MAX_PROGRAMS", 4)  # several launches share the scratch memory
    rng = random.Random(0)
    num_points = 60 if HAS_GPU else 6
    filters = [
        None,
        Only(rng.sample(range(NUM_TOKENS), 900), NUM_TOKENS),
        Only(range(NUM_TOKENS - 9, NUM_TOKENS), NUM_TOKENS),
    ]
    sample_points = [
        SamplePoint(
            0,
            replace(sampling, seed=rng.getrandbits(64)),
            rng.randrange(99),
            filters[index % 3],
            reports_overrule=True,
        )
        for index in range(num_points)
    ]
    assert_same_tokens(random_logits(num_points, torch.bfloat16), sample_points)


@pytest.mark.parametrize(
    ("sampling", "kept"), [({"top_k": 2}, 3), ({"top_p": 0.3}, 3), ({"top_p": 0.8}, 4), ({"min_p": 0.82}, 4)]
)
def test_cutoffs_keep_ties_together_and_nothing_more(sampling, kept):
    token_ids = [4200, 7, 4100, 300, 9]
    logits = torch.full((12, NUM_TOKENS), -50.0)
    logits[:, token_ids] = torch.tensor([0, -0.05, -0.05, -0.1, -0.2])
    sample_points = [SamplePoint(0, Sampling(seed=seed, **sampling), 0) for seed in range(12)]
    assert set(assert_same_tokens(logits, sample_points)) == set(token_ids[:kept])


@pytest.mark.parametrize(
    ("temperature", "allowed", "forced_id", "wanted"),
    [
        (0, [4200], None, None),
        (0, [7, 9], None, 4200),
        (1, [7, 9], None, None),  # the top token is forbidden, but most of the probability is not
        (0.05, [7, 9], None, 4200),
        (2, [4200], None, 7),
        (0, None, 4200, None),
        (0, None, 9, 4200),
        (1, None, 4200, 7),
    ],
)
def test_both_samplers_report_where_the_mask_overrules_the_model(temperature, allowed, forced_id, wanted):
    logits = torch.full((1, NUM_TOKENS), -50.0)
    logits[0, [4200, 7, 9]] = torch.tensor([0.4, 0.35, 0.25]).log()
    sampling = Sampling(temperature, logit_bias={9: 5})  # settings do not count as the model's opinion
    point = SamplePoint(0, sampling, 0, allowed and Only(allowed, NUM_TOKENS), forced_id=forced_id)
    for picks in both_picks(logits, [replace(point, reports_overrule=True)]):
        assert picks[0].wanted_id == wanted


def test_greedy_takes_the_lowest_id_among_equals():
    logits = random_logits(1)
    logits[0, [4100, 5, 4101]] = 99
    assert assert_same_tokens(logits, [SamplePoint(0, GREEDY, 0)]) == [5]


def test_bias_bans_and_penalties():
    logits = torch.full((9, NUM_TOKENS), -9.0)
    logits[:, [4200, 8, 3]] = torch.tensor([1.0, 0.7, 0.2])
    logits[8] -= 2
    context = [4200] * 5000  # longer than the buffer is at first, and than a block of the kernel
    frequency, repetition = replace(GREEDY, frequency_penalty=0.2), replace(GREEDY, repetition_penalty=2)
    sample_points = [
        SamplePoint(0, frequency, 1, context_ids=context[:-1]),  # the first two share a segment, and so a context
        SamplePoint(0, frequency, 2, context_ids=context),
        SamplePoint(0, replace(GREEDY, presence_penalty=0.2), 3, context_ids=[4200] * 3),
        SamplePoint(0, replace(GREEDY, presence_penalty=0.9), 2, context_ids=[3, 8, 4200]),
        SamplePoint(0, repetition, 0, context_ids=[4200, 8, 4200]),
        SamplePoint(0, replace(GREEDY, logit_bias={3: 0.6, 4200: -0.4}), 0),
        SamplePoint(0, replace(GREEDY, logit_bias={3: 100}), 0, banned_ids={3, 4200}),
        SamplePoint(0, replace(GREEDY, logit_bias={3: 100}), 0),
        SamplePoint(0, repetition, 0, context_ids=[4200]),
    ]
    assert assert_same_tokens(logits, sample_points, [2, 1, 1, 1, 1, 2, 1]) == [4200, 8, 4200, 3, 4200, 3, 8, 3, 8]


def test_logprobs_are_those_before_any_setting():
    allowed = Only([5, 4200], NUM_TOKENS)
    sample_points = [
        SamplePoint(0, Sampling(0.5, logit_bias={5: 3}, num_top_logprobs=20), 0, allowed),
        SamplePoint(0, GREEDY, 0),
        SamplePoint(0, Sampling(num_top_logprobs=0), 0, forced_id=17),
    ]
    device, host = both_picks(random_logits(3), sample_points)
    assert device[1] == host[1]
    for index in (0, 2):
        assert device[index].token_id == host[index].token_id
        assert device[index].logprobs.chosen == pytest.approx(host[index].logprobs.chosen, abs=1e-4)
        assert list(dict(device[index].logprobs.top)) == list(dict(host[index].logprobs.top))
        assert dict(device[index].logprobs.top) == pytest.approx(dict(host[index].logprobs.top), abs=1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_choice_that_fails_does_so_alone_and_only_when_read():
    class Failing:
        def mask(self):
            raise GrammarError("too many items")

    logits = random_logits(7)
    logits[0, 4200] = logits[2, 9] = float("nan")
    logits[1, 3] = float("inf")
    sample_points = [
        SamplePoint(0, Sampling(top_p=0.5), 0, Only([1], NUM_TOKENS)),
        SamplePoint(0, GREEDY, 0),
        SamplePoint(0, Sampling(num_top_logprobs=2), 0, forced_id=1),
        SamplePoint(0, Sampling(), 0, Only([], NUM_TOKENS)),
        SamplePoint(0, GREEDY, 0, Failing()),
        SamplePoint(0, Sampling(logit_bias={NUM_TOKENS: 1}), 0),
        SamplePoint(0, Sampling(), 0),
    ]
    device, host = both_picks(logits, sample_points)
    failures = [(SamplingError, "not finite")] * 3
    failures += [(SamplingError, "allows no token"), (GrammarError, "too many"), (ValueError, "lacks")]
    for index, (kind, words) in enumerate(failures):
        with pytest.raises(kind, match=words):
            device[index]
    assert device[6] == host[6]
