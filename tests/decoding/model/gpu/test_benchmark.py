import gc
import re

import pytest

from benchmarks.gpu.__main__ import main


@pytest.mark.slow
def test_the_tiny_benchmark_fills_the_table(capsys, monkeypatch):
    monkeypatch.setattr(gc, "freeze", lambda: None)

    assert main(["--tiny", "--no-tests"]) == 0

    table = capsys.readouterr().out
    for row in ("1-token step", "16-token step", "prefill", "ratio of the two"):
        assert re.search(rf"{row}.* \| \d.* \| [≤≥]", table)
    alone, _, plain = map(float, re.findall(r"\| replayed tool calls.* ([\d.]+) a step", table))
    assert alone > 1.2
    assert plain <= 2  # one token a step for each of two clients
