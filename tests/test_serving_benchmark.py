import json
import subprocess
import sys

import pytest

from benchmarks.serving.runner import step_seconds
from benchmarks.serving.script import ScriptedModel, Scripts
from decoding.batch import Batch, SamplePoint, Segment
from decoding.sampling import Sampling

PIECES = ["a", "b", "c", "bc", "abc", "<end>"]


def test_a_step_is_bound_by_memory_and_then_by_arithmetic():
    assert [step_seconds(n) for n in (1, 200, 720)] == pytest.approx([0.006004, 0.0068, 0.02])


def test_the_script_goes_on_after_a_cached_prefix_a_rejected_draft_and_another_split():
    model = ScriptedModel(Scripts(PIECES, [[4, 2, 5]]), num_pages=4, page_size=2)

    def pick(token_ids, start, reply_index):
        point = SamplePoint(len(token_ids) - 1, Sampling(seed=0), reply_index)
        (offset,) = model.forward(Batch([Segment(token_ids, start, [3, 1, 0])], [point]))
        return PIECES[model.next_token(0, offset)]

    model.forward(Batch([Segment([4, 3], 0, [3])], []))
    assert pick([1], 2, 0) == "abc"
    assert pick([4, 4, 4], 3, 3) == "<end>"
    assert [pick([0], 3, 1), pick([3], 4, 2), pick([2], 5, 3)] == ["bc", "c", "<end>"]


@pytest.mark.slow
def test_the_benchmark_drives_the_real_server_and_ends_in_json():
    command = [sys.executable, "-m", "benchmarks.serving", "--simulate", "--seconds", "1", "--loads", "calls-1"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    figures = json.loads(output.splitlines()[-1])["calls-1"]
    assert output.startswith("Simulated") and figures["mode"] == "simulated"
    assert figures["requests_per_s"] > 0 and 0 < figures["device_busy"] < 1
    assert figures["rows_per_step"] > figures["tokens_per_step"] > 1
