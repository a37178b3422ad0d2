"""Starts the real server, drives it over HTTP, and prints a table and a last line of JSON.

The model is Llama-3.1-8B's shape with random weights on a GPU, or without one a timer that stands for an H100.
Either way its picks are replaced by scripted replies, and all of the host's work is real.
Flags that are not listed here go to `tooljig serve`.
"""

import argparse
import gc
import json
import tempfile
from pathlib import Path

import torch
import uvloop

from benchmarks.serving.checkpoint import write_checkpoint
from benchmarks.serving.counters import DeviceCounters
from benchmarks.serving.loads import LOADS, Load, Workload
from benchmarks.serving.measure import WARM_UP_S, Figures, Target, measure
from benchmarks.serving.server import running_server

# Untimed. It brings the catalogs into the caches and teaches the drafter, whichever loads follow.
_PRIMING, _PRIMING_S = Load("calls", 16), 1.0
_COLUMNS = {
    "requests_per_s": ("requests/s", ".1f"),
    "tokens_per_s": ("tokens/s", ",.0f"),
    "device_busy": ("device busy", ".0%"),
    "tokens_per_step": ("tokens a step", ".1f"),
    "rows_per_step": ("computed a step", ".1f"),
    "server_cpu_ms_per_request": ("server CPU a request, ms", ".1f"),
    "median_latency_ms": ("median latency, ms", ",.0f"),
}


def main() -> None:
    options, server_flags = _parser().parse_known_args()
    uses_gpu = torch.cuda.is_available() and not options.simulate
    mode = "replayed" if uses_gpu else "simulated"
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        workload = Workload(write_checkpoint(folder))
        priming = workload.conversations(_PRIMING, _PRIMING_S + 2 * WARM_UP_S)
        planned = {name: workload.conversations(LOADS[name], options.seconds + 2 * WARM_UP_S) for name in options.loads}
        workload.scripts().save(folder)
        gc.freeze()
        results = {}
        with running_server(folder, uses_gpu, server_flags) as (port, process):
            target = Target(port, process, DeviceCounters(folder))
            uvloop.run(measure(_PRIMING, priming, _PRIMING_S, target))
            print(_heading(uses_gpu), flush=True)
            for name, conversations in planned.items():
                figures = uvloop.run(measure(LOADS[name], conversations, options.seconds, target))
                print(_row(name, figures), flush=True)
                results[name] = {"mode": mode} | {key: round(value, 3) for key, value in figures._asdict().items()}
    print(f"\n{json.dumps(results)}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__, allow_abbrev=False)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS), metavar="LOAD", help="of %(choices)s")
    parser.add_argument("--seconds", type=float, default=8, help="timed for each load (default: %(default)s)")
    parser.add_argument("--simulate", action="store_true", help="use the timer even if there is a GPU")
    return parser


def _heading(uses_gpu: bool) -> str:
    label = "Simulated: a timer stands for Llama-3.1-8B on an H100, at max(6 + 0.004 n, n / 36) ms for n tokens."
    if uses_gpu:
        label = f"Replayed: Llama-3.1-8B's shape with random weights, on {torch.cuda.get_device_name()}."
    titles = ["load", *(title for title, _ in _COLUMNS.values())]
    return f"{label} Replies are scripted.\n\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|"


def _row(name: str, figures: Figures) -> str:
    return f"| {name} | {' | '.join(format(getattr(figures, key), spec) for key, (_, spec) in _COLUMNS.items())} |"


if __name__ == "__main__":
    main()
