"""Measures OpenAI-compatible servers side by side, one after another, and writes a table and a plot.

    python -m benchmarks.compare tooljig=http://127.0.0.1:8000/v1 other=http://127.0.0.1:8001/v1

The first server is compared with the best of the others. Start each afresh: a second run measures its caches.
OPENAI_API_KEY, if it is set, is sent to all of them.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import httpx

from benchmarks.client import measure
from benchmarks.report import write_report
from benchmarks.workloads.conversations import own_workloads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--workload", type=Path, action="append", help="a file of conversations, instead of our own")
    parser.add_argument("--clients", type=int, default=1, help="for those files")
    parser.add_argument("--size", type=int, default=24, help="requests in each of our own call workloads")
    parser.add_argument("--output", type=Path, default=Path("build/compare"), help="default: %(default)s")
    options = parser.parse_args()
    workloads = {
        path.stem: ([json.loads(line) for line in path.read_bytes().splitlines() if line.strip()], options.clients)
        for path in options.workload or ()
    } or own_workloads(options.size)
    rows = []
    for server in options.servers:
        name, _, url = server.partition("=") if "=" in server else (server, "", server)
        url, key = url.rstrip("/").removesuffix("/v1") + "/v1", os.environ.get("OPENAI_API_KEY") or "unused"
        for title, (workload, num_clients) in workloads.items():
            try:
                result = measure(url, workload, num_clients, f"{name}, {title}", key)
            except httpx.HTTPError as error:
                sys.exit(f"\n{name} at {url} does not answer: {error}")
            rows.append({"server": name, "workload": title, **result._asdict()})
    print(write_report(rows, options.output))


if __name__ == "__main__":
    main()
