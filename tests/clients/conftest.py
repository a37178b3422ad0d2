import os

import pytest

from tests.servers import serving

# Before the clients are imported: nothing may leave the machine.
os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_TELEMETRY": "False",
    "DO_NOT_TRACK": "1",
}


@pytest.fixture(scope="session")
def granite():
    # Some clients drop a temperature that they think their model refuses.
    with serving("--api-key", "s3cret", "--temperature", 0) as server:
        yield server
