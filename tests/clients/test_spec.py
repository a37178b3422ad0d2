"""Requests made up from the server's own OpenAPI spec."""

import re
import subprocess
import sys
from pathlib import Path

from tests.servers import serving


def test_schemathesis_finds_no_server_error(tmp_path):
    # A short context and a short time keep the replies short.
    with serving("HuggingFaceTB/SmolLM2-135M-Instruct", "--max-model-len", 64, "--request-timeout", 1) as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.root}/openapi.json"]
        options = ["--checks", "not_a_server_error", "--max-examples", "60", "--seed", "1", "--phases", "fuzzing"]
        run = subprocess.run([*command, *options, "--suppress-health-check", "all"], cwd=tmp_path, capture_output=True)
        assert run.returncode == 0, run.stdout.decode() + server.log[-3000:]
        assert "Traceback" not in server.log
        # Which routes a made-up request gets through is chance, but some must reach the model.
        assert re.search("POST /v1/(chat/completions|responses|messages) 200", server.log)
