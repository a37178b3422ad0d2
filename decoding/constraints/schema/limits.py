"""Bounds on one schema. Work is counted in steps, not seconds, so a schema always compiles the same way."""

# Past these, a schema is refused.
MAX_BYTES = 2_000_000
MAX_SUBSCHEMAS = 20_000
MAX_NESTING = 64
MAX_PATH_LENGTH = 4_000  # Of the JSON pointer to a subschema, and of its `$id`.
MAX_EVALUATIONS = 20_000  # Subschemas that apply to one value, counted once for each way to reach them.
MAX_PATTERN_LENGTH = 10_000
MAX_UNROLLED_PATTERN_LENGTH = 200_000
MAX_PATTERN_BYTES = 10_000_000  # Of one pattern, as the validator compiles it.
MAX_TOTAL_PATTERN_BYTES = 100_000_000
MAX_STEPS = 600_000
MAX_RULES = 20_000  # llguidance numbers a whole grammar's symbols with 16 bits.
MAX_GRAMMAR_BYTES = 4_000_000
MAX_RULE_DEPTH = 400  # llguidance compiles rules recursively, on the calling thread's stack.
MAX_ROW_WIDTH = 1_500  # Keys and alternatives open at one point. llguidance stops at 2,000 parser items.

# Past these, the mask gets wider and the check does the rest.
MAX_UNION_WEIGHT = 1_000  # Alternatives and their keys, after combinators are multiplied out.
# The same on a second attempt, if the keys that the alternatives share made the first too wide.
RETRY_UNION_WEIGHT = 50
MAX_NEGATION_STEPS = 40_000
MAX_REGEX_PROBES = 300
MAX_REMAINDERS = 2_000  # The sum of the `multipleOf` steps, each without its decimal point.

# No reply is this long: a larger maximum is no maximum, and a larger minimum cannot be met.
MAX_COUNT = 10_000_000
# Past this, a value fails the check.
MAX_VALUE_NESTING = 128
# Past this, a failed check names no place within the value.
MAX_REPORT_EVALUATIONS = 20_000


class Budget:
    def __init__(self, num_steps: int) -> None:
        self._num_left = num_steps

    def spend(self, num_steps: int = 1) -> bool:
        """Whether the steps were still within the budget."""
        self._num_left -= num_steps
        return self._num_left >= 0
