"""One sequence's share of a step: what the model is asked, and how much of its answer is kept."""

import itertools

from decoding.batch import Batch, Picks, SamplePoint, Segment
from decoding.engine.drafts.drafter import DraftPoint
from decoding.engine.drafts.ngram_guesser import NgramGuesser
from decoding.engine.sequence import Sequence
from decoding.job import Output

# A chained sequence has no drafts. Its few guesses only show when drafts would pay again.
_CHAINED_STEPS_PER_GUESS = 6


class SequenceStep:
    def __init__(
        self,
        sequence: Sequence,
        stop: int,
        points: list[DraftPoint],
        drafted_ids: list[int],
        pending_pick: int | None = None,
    ) -> None:
        """Known tokens are computed up to `stop`. There are draft points only if that is all of them."""
        self.sequence = sequence
        self.stop = stop
        self.points = points
        self._drafted_ids = drafted_ids
        self._pending_pick = pending_pick
        self._sample_indexes: dict[int, int] = {}  # into the batch's sample points, by position

    @property
    def can_be_chained(self) -> bool:
        """Whether the next step can be planned before this one's pick is known."""
        sequence = self.sequence
        return (
            len(self.points) == 1
            and not self._drafted_ids
            and self._is_current
            and self.stop + 1 < sequence.max_length
            and not sequence.job.sampling.has_penalties
            and (sequence.matcher is None or sequence.is_mask_optional(self.stop + 1))
        )

    def chained(self) -> "SequenceStep":
        """The next step. It computes the token that this one picks, and picks another, without a mask."""
        stop = self.stop + 1
        return SequenceStep(self.sequence, stop, [DraftPoint(stop, None)], [], self._sample_indexes[self.stop])

    def add_to(self, batch: Batch, first_row: int) -> int:
        """Returns the number of rows added."""
        sequence, stop, sample_points = self.sequence, self.stop, batch.sample_points
        job, start = sequence.job, sequence.num_computed
        if self._pending_pick is None:
            token_ids = sequence.token_ids[start:stop] + self._drafted_ids
        else:
            token_ids, start = [0], stop - 1
        table = sequence.table
        batch.segments.append(Segment(token_ids, start, table.page_ids, table.state, self._pending_pick))
        sequence.num_computed = stop
        sequence.num_steps_in_flight += bool(self.points)

        def add_sample_point(position: int) -> SamplePoint:
            self._sample_indexes[position] = len(sample_points)
            added = SamplePoint(first_row + position - 1 - start, job.sampling, position - sequence.num_prompt_tokens)
            added.reports_overrule = job.reports_overrules
            sample_points.append(added)
            return added

        for position in itertools.takewhile(stop.__ge__, sequence.unscored_positions):
            if position > start:  # the others are scored by the step in flight
                add_sample_point(position).forced_id = sequence.token_ids[position]
        has_penalties = job.sampling.has_penalties
        for point in self.points:
            sample_point = add_sample_point(point.position)
            sample_point.allowed = point.matcher
            if sample_point.reply_index < job.min_tokens:
                sample_point.banned_ids = sequence.end_ids
            if has_penalties:
                sample_point.context_ids = sequence.token_ids + self._drafted_ids[: point.position - stop]
            sample_point.may_skip_mask = sequence.is_mask_optional(point.position)
            if point.advance is not None and point.position < start + len(token_ids):
                for position in point.advance.scored_positions:
                    add_sample_point(position).forced_id = point.advance.token_ids[position - point.position]
        return len(token_ids)

    def verify(self, picks: Picks, guesser: NgramGuesser | None) -> Output | None:
        """Accept drafted tokens for as long as they equal the picks. That is exact at any temperature."""
        sequence = self.sequence
        if not self.points:
            self._score_forced(picks, self.stop)
            return sequence.report()
        sequence.num_steps_in_flight -= 1
        if self._pending_pick is not None:
            if not self._is_current:
                return None
            self.points[0].matcher = sequence.matcher
            if sequence.num_steps % _CHAINED_STEPS_PER_GUESS:
                guesser = None
            elif guesser is not None:
                self.points[0].guess = guesser.guess(guesser.context, sequence.matcher)
        sequence.num_steps += 1
        sequence.num_computed = self.stop + len(self._drafted_ids)
        for point, following in itertools.zip_longest(self.points, self.points[1:]):
            if sequence.unscored_positions:
                self._score_forced(picks, point.position)
            pick = picks[self._sample_indexes[point.position]]
            is_guessed = point.guess is not None and point.guess.token_id == pick.token_id
            advance = point.advance if is_guessed else None
            if advance is None:
                if self._is_refused(point, pick.token_id):
                    sequence.pick_again(point.position)
                    break
                advance = sequence.advance(point.matcher, [pick.token_id], point.position)
            is_drafted = is_guessed and following is not None
            if guesser is not None:
                guesser.follow(point.guess, advance.token_ids, following.context if is_drafted else None)
            sequence.record(point.position, pick)
            sequence.apply(advance, "drafted" if is_drafted else "sampled")
            if not is_guessed:
                sequence.num_computed = point.position
                break
        self._score_forced(picks, sequence.num_computed)
        return sequence.report()

    @property
    def _is_current(self) -> bool:
        """False for a chained step if the pick before it was refused, or was followed by jump-forward tokens."""
        return len(self.sequence.token_ids) == self.stop and not self.sequence.finish_reason

    def _is_refused(self, point: DraftPoint, token_id: int) -> bool:
        may_be_unmasked = self._pending_pick is not None or self.sequence.is_mask_optional(point.position)
        return may_be_unmasked and point.matcher is not None and not point.matcher.allows(token_id)

    def _score_forced(self, picks: Picks, last_position: int) -> None:
        positions = self.sequence.unscored_positions
        while positions and positions[0] <= last_position:
            self.sequence.record(positions[0], picks[self._sample_indexes[positions[0]]])
            positions.popleft()
