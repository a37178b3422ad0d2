"""Measures a pattern before the validator sees it. Building `(a{10}){10}` spells out all 100 letters, under the GIL."""

import re

# Any text splits into these, so patterns that `syntax` does not read are measured too.
_TOKEN = re.compile(r"\\[pPux]\{\w*\}|\\.|\[(?:\\.|[^\]\\])*+\]|\{(?P<count>[0-9]+),?[0-9]*\}|.", re.DOTALL)


def is_unrolled_within(pattern: str, max_length: int) -> bool:
    """Whether the pattern stays within this length once each repeat is written out its least number of times."""
    lengths, last = [0], 0  # Of each open group so far, and of the latest item.
    for token in _TOKEN.finditer(pattern):
        if token[0] == "(":
            lengths.append(0)
            last = 0
        elif token["count"]:
            unrolled = last * max(int(token["count"].lstrip("0")[:12] or 0), 1)
            lengths[-1] += unrolled - last
            last = unrolled
        else:
            last = lengths.pop() if token[0] == ")" and len(lengths) > 1 else 1
            lengths[-1] += last
        if lengths[-1] > max_length:
            return False
    return True
