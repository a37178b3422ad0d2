import json
import subprocess
import sys


def test_the_benchmark_measures_a_named_file_and_writes_its_report(babbler, tmp_path):
    def conversation(**fields):
        turn = {"messages": [{"role": "user", "content": "Go."}], "parallel_tool_calls": False, **fields}
        return json.dumps({"tools": [{"type": "function", "function": {"name": "ring"}}], "turns": [turn]})

    (workload := tmp_path / "mine.jsonl").write_text(f"{conversation(tool_choice='required')}\n{conversation(n=0)}\n")
    arguments = [f"a={babbler.url}", f"b={babbler.root}", "--workload", workload, "--output", tmp_path]
    subprocess.run([sys.executable, "-m", "benchmarks.compare", *arguments], check=True)
    rows = json.loads((tmp_path / "results.json").read_text())
    assert [(row["server"], row["num_errors"], row["num_invalid"]) for row in rows] == [("a", 1, 0), ("b", 1, 0)]
    assert "| mine |" in (tmp_path / "table.md").read_text() and (tmp_path / "plot.png").stat().st_size
