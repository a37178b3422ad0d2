"""Learns from the steps themselves what one more token in a step costs."""

_DECAY = 0.99


class StepCost:
    """A least-squares line through recent steps: seconds = fixed + per_token * tokens."""

    def __init__(self) -> None:
        # A step's fixed cost, in units of one token's cost. It starts at a laptop's value.
        self.fixed_in_tokens = 8.0
        self._weight = self._tokens = self._seconds = self._tokens_squared = self._product = 0.0

    def record(self, num_tokens: int, seconds: float) -> None:
        # Timing noise grows with a step's length; unweighted, one prompt chunk would drown the short steps.
        weight = 1 / (num_tokens + self.fixed_in_tokens) ** 2
        self._weight = self._weight * _DECAY + weight
        self._tokens = self._tokens * _DECAY + weight * num_tokens
        self._seconds = self._seconds * _DECAY + weight * seconds
        self._tokens_squared = self._tokens_squared * _DECAY + weight * num_tokens**2
        self._product = self._product * _DECAY + weight * num_tokens * seconds
        mean_tokens, mean_seconds = self._tokens / self._weight, self._seconds / self._weight
        variance = self._tokens_squared / self._weight - mean_tokens**2
        if variance < 1:  # steps of one size say nothing about the slope
            return
        per_token = max((self._product / self._weight - mean_tokens * mean_seconds) / variance, 1e-9)
        self.fixed_in_tokens = min(max(mean_seconds / per_token - mean_tokens, 2.0), 256.0)
