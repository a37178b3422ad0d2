"""Has a running server call one required tool for each of some real schemas, and judges the calls.

    python -m benchmarks.schema_calls http://127.0.0.1:8000/v1 FILE

FILE is as for `benchmarks.schemas`. The judge is the `jsonschema` package, which the server does not use.
"""

import argparse
import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

from benchmarks.client import is_valid


def call(url: str, row: dict[str, Any]) -> str:
    tools = [{"type": "function", "function": {"name": "save", "parameters": row["schema"]}}]
    request = {
        "messages": [{"role": "user", "content": "Save one short, realistic example."}],
        "tools": tools,
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "temperature": 1,
        "max_tokens": 1024,
        "seed": 0,
    }
    reply = httpx.post(f"{url}/chat/completions", json=request, timeout=None)
    if reply.is_error:
        print(f"{row['id']}: {reply.json()['error']['message'][:200]}", flush=True)
        return "errors"
    calls = reply.json()["choices"][0]["message"].get("tool_calls", [])
    if not all(is_valid(made["function"], tools) for made in calls):
        print(f"{row['id']}: invalid: {calls}", flush=True)
        return "invalid"
    return "finished" if calls else "cut_off"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("file", type=Path)
    parser.add_argument("--count", type=int, default=300, help="schemas to draw, of those with an object root")
    parser.add_argument("--clients", type=int, default=16)
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.file.read_bytes().splitlines() if line.strip()]
    rows = [row for row in rows if isinstance(row["schema"], dict) and row["schema"].get("type") == "object"]
    counts = Counter(finished=0, cut_off=0, errors=0, invalid=0)
    with ThreadPoolExecutor(options.clients) as pool:
        for outcome in pool.map(
            lambda row: call(options.url, row), random.Random(0).sample(rows, min(options.count, len(rows)))
        ):
            counts[outcome] += 1
            print(f"\r{counts.total()} done", end="", file=sys.stderr)
    print("\n" + json.dumps(counts))


if __name__ == "__main__":
    main()
