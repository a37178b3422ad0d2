"""Builds a sequence's draft: a guess, the jump-forward tokens behind it, the next guess, and so on."""

from dataclasses import dataclass

from decoding.constraints.constraint import Constraint
from decoding.engine.drafts.ngram_guesser import Context, Guess, NgramGuesser
from decoding.engine.sequence import Advance, Sequence

MAX_DRAFT_TOKENS = 48
# A right guess saves less than a whole step, as the next step could have made the guesses behind it.
_STEPS_SAVED = 0.5


@dataclass(slots=True)
class DraftPoint:
    """A position at which the model picks. The pick alone decides: a guess only lets the step go on past it."""

    position: int
    matcher: Constraint | None
    context: Context | None = None  # None if the sequence has no guesser
    guess: Guess | None = None
    advance: Advance | None = None  # what follows if the pick equals the guess


def draft(
    sequence: Sequence, guesser: NgramGuesser, max_tokens: int, step_cost: float
) -> tuple[list[DraftPoint], list[int]]:
    """The draft points of the sequence's next step, and the drafted tokens between the first and the last.

    `step_cost` is this sequence's share of a step's fixed cost, in tokens. The draft ends where the
    tokens likely to be wasted cost more than the steps likely to be saved.
    """
    context = guesser.context
    points = [DraftPoint(len(sequence.token_ids), sequence.matcher, context)]
    token_ids: list[int] = []
    chance = 1.0  # that every guess so far is right
    while True:
        point = points[-1]
        point.guess = guesser.guess(context, point.matcher)
        if point.guess is None:
            break
        chance *= point.guess.chance
        gain, loss_per_token = chance * step_cost * _STEPS_SAVED, 1 - chance
        if gain < loss_per_token or len(token_ids) >= max_tokens:
            break
        advance = point.advance = sequence.advance(point.matcher, [point.guess.token_id], point.position)
        num_tokens = len(advance.token_ids)
        if advance.finish_reason:  # nothing is picked after it, but scoring its forced tokens now saves a step
            num_tokens = max(advance.scored_positions, default=point.position) - point.position
        if len(token_ids) + num_tokens > max_tokens or gain < loss_per_token * num_tokens:
            break
        token_ids += advance.token_ids[:num_tokens]
        if advance.finish_reason:
            break
        context = guesser.after(context, advance.token_ids)
        points.append(DraftPoint(point.position + num_tokens, advance.matcher, context))
    return points, token_ids
