"""How a token is picked from the model's logits, and what is reported of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Sampling:
    """Applied in this order: bias, penalties, the mask, temperature, top_k, top_p, min_p."""

    temperature: float = 1.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0  # on the reply's tokens, as OpenAI defines it
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0  # on the prompt's tokens too, as transformers defines it
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    num_top_logprobs: int | None = None  # None reports no logprobs at all

    def __post_init__(self) -> None:
        """A client's integers can have any size, but only 64 bits cross to the engine. Neither change alters a pick."""
        object.__setattr__(self, "seed", self.seed % 2**64)
        object.__setattr__(self, "top_k", min(self.top_k, 2**31))

    @property
    def is_greedy(self) -> bool:
        """Dividing fp32 logits by a temperature this near to 0 could overflow, and would pick the same."""
        return self.temperature < 1e-6

    @property
    def has_cutoffs(self) -> bool:
        """Without them, a token that wins among all tokens also wins under any mask that allows it."""
        return not self.is_greedy and bool(self.top_k > 0 or self.top_p < 1 or self.min_p)

    @property
    def has_penalties(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)


@dataclass(frozen=True, slots=True)
class Logprobs:
    """The model's own log-probabilities at one position, before any mask or setting."""

    chosen: float
    top: list[tuple[int, float]]  # (token id, logprob), likeliest first


class SamplingError(Exception):
    """No token can be picked: the logits are not numbers, or nothing is allowed."""

    NOT_FINITE = "the model's logits are not finite numbers"
    NOTHING_ALLOWED = "the grammar allows no token here"
