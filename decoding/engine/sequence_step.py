"""One sequence's part in a step: what the model is asked, and how much of its answer is kept."""

from decoding.batch import Batch, Choice, Picks, Segment
from decoding.engine.drafts.drafter import Fork
from decoding.engine.drafts.ngram_guesser import Guesser
from decoding.engine.sequence import Sequence
from decoding.job import Output


class Part:
    def __init__(self, sequence: Sequence, stop: int, forks: list[Fork], drafted_ids: list[int]) -> None:
        """Known tokens are computed up to `stop`. There are forks only if that is all of them."""
        self.sequence = sequence
        self.stop = stop
        self._forks = forks
        self._drafted_ids = drafted_ids
        self._choice_indexes: dict[int, int] = {}  # by the position that the choice fills

    def add_to(self, batch: Batch, first_row: int) -> int:
        """Returns the number of rows added."""
        sequence = self.sequence
        job, start = sequence.job, sequence.num_computed
        token_ids = sequence.token_ids[start : self.stop] + self._drafted_ids
        batch.segments.append(Segment(token_ids, start, sequence.table.page_ids, sequence.table.state))
        forks = {fork.position: fork for fork in self._forks}
        scored = range(sequence.num_reported, start + len(token_ids) + 1)
        has_penalties = job.sampling.has_penalties
        known_ids = sequence.token_ids + self._drafted_ids if has_penalties or sequence.wants_logprobs else []
        for position in scored if sequence.wants_logprobs else forks:
            reply_index = position - sequence.num_prompt_tokens
            choice = Choice(first_row + position - 1 - start, job.sampling, reply_index)
            if position in forks:
                choice.allowed = forks[position].matcher
                choice.may_skip_mask = position > self.stop and not job.sampling.has_cutoffs
                if reply_index < job.min_tokens:
                    choice.banned_ids = sequence.end_ids
                if has_penalties:
                    choice.context_ids = known_ids[:position]
            else:
                choice.forced_id = known_ids[position]
            self._choice_indexes[position] = len(batch.choices)
            batch.choices.append(choice)
        return len(token_ids)

    def settle(self, picks: Picks, guesser: Guesser | None) -> Output | None:
        """Follow the picks for as long as they equal the guesses. That is exact at any temperature."""
        sequence = self.sequence
        sequence.num_computed = self.stop
        sequence.num_steps += bool(self._forks)
        for fork in self._forks:
            token_id = picks[self._choice_indexes[fork.position]].token_id
            is_guessed = fork.guess is not None and fork.guess.token_id == token_id
            if not is_guessed and fork.position > self.stop and fork.matcher and not fork.matcher.allows(token_id):
                sequence.num_computed = fork.position - 1  # picked without its mask: the next step picks again
                break
            move = fork.move if is_guessed and fork.move else sequence.move(fork.matcher, [token_id], fork.position)
            sequence.num_computed = fork.position
            sequence.apply(move, "drafted" if is_guessed and fork is not self._forks[-1] else "sampled")
            if guesser is not None:
                guesser.learn(fork.guess, move.token_ids)
            if not is_guessed:
                break
        scored = range(sequence.num_reported, sequence.num_computed + 1) if sequence.wants_logprobs else ()
        return sequence.report([p for at in scored if (p := picks[self._choice_indexes[at]].logprobs)])
