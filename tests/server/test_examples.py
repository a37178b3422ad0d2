import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("call.sh", ['"name":"get_weather"', "Oslo"]),
        ("agent.py", ['{"city": "Lima"} -> {"celsius": 24}', "-> Error: there is no station in Atlantis"]),
        ("extract.py", ["Booking(name='Ada', date=datetime.date(2027, 3, 14), guests=4)"]),
        ("mcp_agent.py", ["count_stock", "-> 42 units"]),
    ],
)
def test_the_example_runs(granite, name, parts):
    command = ["sh" if name.endswith(".sh") else sys.executable, EXAMPLES / name]
    run = subprocess.run(command, env=os.environ | {"OPENAI_BASE_URL": granite.url}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert all(part in run.stdout for part in parts), run.stdout
