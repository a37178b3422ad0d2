"""One sequence's part in a step: what the model is asked, and how much of its answer is kept."""

from decoding.batch import Batch, Picks, SamplePoint, Segment
from decoding.engine.drafts.drafter import DraftPoint
from decoding.engine.drafts.ngram_guesser import NgramGuesser
from decoding.engine.sequence import Sequence
from decoding.job import Output


class SequenceStep:
    def __init__(self, sequence: Sequence, stop: int, points: list[DraftPoint], drafted_ids: list[int]) -> None:
        """Known tokens are computed up to `stop`. There are forks only if that is all of them."""
        self.sequence = sequence
        self.stop = stop
        self._points = points
        self._drafted_ids = drafted_ids
        self._sample_indexes: dict[int, int] = {}  # by the position that the choice fills

    def add_to(self, batch: Batch, first_row: int) -> int:
        """Returns the number of rows added."""
        sequence = self.sequence
        job, start = sequence.job, sequence.num_computed
        token_ids = sequence.token_ids[start : self.stop] + self._drafted_ids
        batch.segments.append(Segment(token_ids, start, sequence.table.page_ids, sequence.table.state))
        points = {point.position: point for point in self._points}
        scored = range(sequence.num_reported, start + len(token_ids) + 1)
        has_penalties = job.sampling.has_penalties
        known_ids = sequence.token_ids + self._drafted_ids if has_penalties or sequence.wants_logprobs else []
        for position in scored if sequence.wants_logprobs else points:
            reply_index = position - sequence.num_prompt_tokens
            sample_point = SamplePoint(first_row + position - 1 - start, job.sampling, reply_index)
            if position in points:
                sample_point.allowed = points[position].matcher
                sample_point.may_skip_mask = position > self.stop and not job.sampling.has_cutoffs
                if reply_index < job.min_tokens:
                    sample_point.banned_ids = sequence.end_ids
                if has_penalties:
                    sample_point.context_ids = known_ids[:position]
            else:
                sample_point.forced_id = known_ids[position]
            self._sample_indexes[position] = len(batch.sample_points)
            batch.sample_points.append(sample_point)
        return len(token_ids)

    def verify(self, picks: Picks, guesser: NgramGuesser | None) -> Output | None:
        """Follow the picks for as long as they equal the guesses. That is exact at any temperature."""
        sequence = self.sequence
        sequence.num_computed = self.stop
        sequence.num_steps += bool(self._points)
        for point in self._points:
            token_id = picks[self._sample_indexes[point.position]].token_id
            is_guessed = point.guess is not None and point.guess.token_id == token_id
            if not is_guessed and point.position > self.stop and point.matcher and not point.matcher.allows(token_id):
                sequence.num_computed = point.position - 1  # picked without its mask: the next step picks again
                break
            advance = (
                point.advance
                if is_guessed and point.advance
                else sequence.advance(point.matcher, [token_id], point.position)
            )
            sequence.num_computed = point.position
            sequence.apply(advance, "drafted" if is_guessed and point is not self._points[-1] else "sampled")
            if guesser is not None:
                guesser.learn(point.guess, advance.token_ids)
            if not is_guessed:
                break
        scored = range(sequence.num_reported, sequence.num_computed + 1) if sequence.wants_logprobs else ()
        return sequence.report([p for at in scored if (p := picks[self._sample_indexes[at]].logprobs)])
