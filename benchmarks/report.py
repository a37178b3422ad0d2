"""A table and a plot of requests per second, by server and workload."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.client import Json


def write_report(rows: list[Json], folder: Path) -> str:
    """Writes results.json, table.md and plot.png, and returns the table."""
    servers, workloads = (list(dict.fromkeys(row[key] for row in rows)) for key in ("server", "workload"))
    cells = {(row["server"], row["workload"]): row for row in rows}
    lines = [["workload", *servers, "ratio to the best other"], ["---"] * (len(servers) + 2)]
    for workload in workloads:
        first, *others = (cells[server, workload]["requests_per_s"] for server in servers)
        ratio = f"{first / max(others):.2f}×" if any(others) else ""
        lines.append([workload, *(_cell(cells[server, workload]) for server in servers), ratio])
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes, width = figure.subplots(), 0.84 / len(servers)
    for index, server in enumerate(servers):
        places = [at + (index - (len(servers) - 1) / 2) * width for at in range(len(workloads))]
        rates = [cells[server, workload]["requests_per_s"] for workload in workloads]
        axes.bar_label(axes.bar(places, rates, width, label=server), fmt="%.2f", fontsize=8)
    axes.set_xticks(range(len(workloads)), workloads)
    axes.set_ylabel("requests per second")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(rows, indent=1))
    (folder / "table.md").write_text(table, "utf-8")
    figure.savefig(folder / "plot.png", dpi=120)
    return table


def _cell(row: Json) -> str:
    faults = [f"{row[f'num_{kind}']} {kind}" for kind in ("invalid", "errors") if row[f"num_{kind}"]]
    return f"{row['requests_per_s']:.2f}" + (f" ({', '.join(faults)})" if faults else "")
