"""Looks ahead of a sequence: a guess, the forced tokens behind it, the next guess, and so on."""

from dataclasses import dataclass

from decoding.constraints.constraint import Constraint
from decoding.engine.drafts.ngram_guesser import Guess, Guesser
from decoding.engine.sequence import Move, Sequence

MAX_DRAFT_TOKENS = 48
# A right guess saves less than a whole step, as the next step could have made the guesses behind it.
_STEPS_SAVED = 0.5


@dataclass(slots=True)
class Fork:
    """A position at which the model picks. The pick alone decides: a guess only prepares the next fork."""

    position: int
    matcher: Constraint | None
    guess: Guess | None = None
    move: Move | None = None  # what follows if the pick equals the guess


def draft(sequence: Sequence, guesser: Guesser, max_tokens: int, step_cost: float) -> tuple[list[Fork], list[int]]:
    """The forks of the sequence's next step, and the drafted tokens between the first and the last.

    `step_cost` is this sequence's share of a step's fixed cost, in tokens. The draft ends where the
    tokens likely to be wasted cost more than the steps likely to be saved.
    """
    forks = [Fork(len(sequence.token_ids), sequence.matcher)]
    token_ids: list[int] = []
    context = guesser.context
    chance = 1.0  # that every guess so far is right
    while True:
        fork = forks[-1]
        fork.guess = guesser.guess(context, fork.matcher)
        if fork.guess is None:
            break
        chance *= fork.guess.chance
        gain, loss_per_token = chance * step_cost * _STEPS_SAVED, 1 - chance
        if gain < loss_per_token:
            break
        move = fork.move = sequence.move(fork.matcher, [fork.guess.token_id], fork.position)
        num_tokens = len(move.token_ids)
        if move.finish_reason or len(token_ids) + num_tokens > max_tokens or gain < loss_per_token * num_tokens:
            break
        token_ids += move.token_ids
        context = guesser.after(context, move.token_ids)
        forks.append(Fork(fork.position + num_tokens, move.matcher))
    return forks, token_ids
