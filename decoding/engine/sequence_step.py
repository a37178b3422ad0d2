"""One sequence's share of a step: what the model is asked, and how much of its answer is kept."""

import itertools

from decoding.batch import Batch, Picks, SamplePoint, Segment
from decoding.engine.drafts.drafter import DraftPoint
from decoding.engine.drafts.ngram_guesser import NgramGuesser
from decoding.engine.sequence import Sequence
from decoding.job import Output


class SequenceStep:
    def __init__(self, sequence: Sequence, stop: int, points: list[DraftPoint], drafted_ids: list[int]) -> None:
        """Known tokens are computed up to `stop`. There are draft points only if that is all of them."""
        self.sequence = sequence
        self.stop = stop
        self._points = points
        self._drafted_ids = drafted_ids
        self._sample_indexes: dict[int, int] = {}  # into the batch's sample points, by position

    def add_to(self, batch: Batch, first_row: int) -> int:
        """Returns the number of rows added."""
        sequence = self.sequence
        job, start = sequence.job, sequence.num_computed
        token_ids = sequence.token_ids[start : self.stop] + self._drafted_ids
        batch.segments.append(Segment(token_ids, start, sequence.table.page_ids, sequence.table.state))

        def add_sample_point(position: int) -> SamplePoint:
            row, reply_index = first_row + position - 1 - start, position - sequence.num_prompt_tokens
            self._sample_indexes[position] = len(batch.sample_points)
            batch.sample_points.append(SamplePoint(row, job.sampling, reply_index))
            batch.sample_points[-1].reports_overrule = job.reports_overrules
            return batch.sample_points[-1]

        for position in itertools.takewhile(self.stop.__ge__, sequence.unscored_positions):
            add_sample_point(position).forced_id = sequence.token_ids[position]
        for point in self._points:
            sample_point = add_sample_point(point.position)
            sample_point.allowed = point.matcher
            if sample_point.reply_index < job.min_tokens:
                sample_point.banned_ids = sequence.end_ids
            if job.sampling.has_penalties:
                sample_point.context_ids = sequence.token_ids + self._drafted_ids[: point.position - self.stop]
            sample_point.may_skip_mask = point.position > self.stop and _is_mask_optional(sample_point)
            if point.advance is not None and point.position < start + len(token_ids):
                for position in point.advance.scored_positions:
                    add_sample_point(position).forced_id = point.advance.token_ids[position - point.position]
        return len(token_ids)

    def verify(self, picks: Picks, guesser: NgramGuesser | None) -> Output | None:
        """Accept drafted tokens for as long as they equal the picks. That is exact at any temperature."""
        sequence = self.sequence
        sequence.num_steps += bool(self._points)
        sequence.num_computed = self.stop + len(self._drafted_ids)
        for point, following in itertools.zip_longest(self._points, self._points[1:]):
            self._score_forced(picks, point.position)
            pick = picks[self._sample_indexes[point.position]]
            is_guessed = point.guess is not None and point.guess.token_id == pick.token_id
            advance = point.advance if is_guessed else None
            if advance is None:
                if point.position > self.stop and point.matcher and not point.matcher.allows(pick.token_id):
                    sequence.num_computed = point.position - 1  # picked without its mask: the next step picks again
                    break
                advance = sequence.advance(point.matcher, [pick.token_id], point.position)
            sequence.record(point.position, pick)
            sequence.apply(advance, "drafted" if is_guessed and following else "sampled")
            if guesser is not None:
                guesser.learn(guesser.context, point.guess, pick.token_id)
                drafted = following.context if is_guessed and following else None
                guesser.context = drafted or guesser.after(guesser.context, advance.token_ids)
            if not is_guessed:
                sequence.num_computed = point.position
                break
        self._score_forced(picks, sequence.num_computed)
        return sequence.report()

    def _score_forced(self, picks: Picks, last_position: int) -> None:
        positions = self.sequence.unscored_positions
        while positions and positions[0] <= last_position:
            self.sequence.record(positions[0], picks[self._sample_indexes[positions[0]]])
            positions.popleft()


def _is_mask_optional(point: SamplePoint) -> bool:
    """Whether a pick that is made without the mask, and turns out to be allowed, says all that is needed."""
    sampling = point.sampling
    if point.reports_overrule:  # only the model's own top token shows that nothing was overruled
        return sampling.is_greedy and not (sampling.logit_bias or sampling.has_penalties or point.banned_ids)
    return not sampling.has_cutoffs
