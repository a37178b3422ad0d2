"""Runs schemas with valid and invalid instances through the masks and the final check.

    python -m benchmarks.schemas FILE

Each line of FILE is {"id", "schema", "tests": [{"data", "valid"}]}. An instance is accepted if the mask allows
each of its tokens and then the end, and the check passes it. Objects stay as open as the schema says.
A file whose lines hold "tools" is timed instead, each line's tools as one grammar.
The last line printed is the result, as JSON.
"""

import argparse
import json
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from decoding.constraints.constraint import Constraint, GrammarError
from decoding.constraints.engines import writer_factory
from decoding.constraints.llguidance_engine.writer import GuidanceWriter
from decoding.constraints.schema import Schema, SchemaError
from decoding.vocabulary import Vocabulary


@dataclass
class Outcome:
    refusal: str = ""
    compile_ms: float = 0
    needs_check: bool = False
    num_rejected_valid: int = 0
    num_accepted_invalid: int = 0
    num_stopped_by_check: int = 0
    mask_us: list[float] = field(default_factory=list)

    @property
    def passes(self) -> bool:
        return not (self.refusal or self.num_rejected_valid or self.num_accepted_invalid)


def is_allowed(matcher: Constraint, text: str, vocabulary: Vocabulary, mask_us: list[float]) -> bool:
    for token_id in [*vocabulary.encode(text), min(vocabulary.end_ids)]:
        start = time.perf_counter()
        mask = matcher.mask()
        mask_us.append((time.perf_counter() - start) * 1e6)
        # Where text is forced, the mask holds only its canonical token. The same bytes are allowed in any split.
        if not (mask[token_id // 8] >> token_id % 8 & 1 or matcher.allows(token_id)):
            return False
        if token_id not in vocabulary.end_ids:
            matcher.consume([token_id])
    return True


def run_schema(row: dict[str, Any], vocabulary: Vocabulary, engine: str) -> Outcome:
    outcome = Outcome()
    try:
        start = time.perf_counter()
        schema, writer = Schema(row["schema"], closed=False), writer_factory(engine, vocabulary)()
        matcher = writer.compile(writer.value(schema)) if schema.is_satisfiable else None
        outcome.compile_ms = (time.perf_counter() - start) * 1e3
        outcome.needs_check = not writer.enforces(schema)
        for test in row["tests"]:
            text = json.dumps(test["data"], ensure_ascii=False)
            allowed = matcher is not None and is_allowed(matcher.copy(), text, vocabulary, outcome.mask_us)
            accepted = allowed and schema.check(text.encode()) is None
            outcome.num_rejected_valid += test["valid"] and not accepted
            outcome.num_accepted_invalid += accepted and not test["valid"]
            outcome.num_stopped_by_check += allowed and not accepted
    except (SchemaError, GrammarError) as error:
        outcome.refusal = f"{type(error).__name__}: {error}"
    return outcome


def takes_format_as_annotation(row: dict[str, Any]) -> bool:
    """The official suite's format.json expects any string to pass. Here formats are asserted."""
    return str(row["id"]).startswith("format-") and all(test["valid"] for test in row["tests"])


def median_and_p99(samples: list[float]) -> dict[str, float]:
    ordered = sorted(samples) or [0.0]
    return {"median": round(statistics.median(ordered), 1), "p99": round(ordered[len(ordered) * 99 // 100], 1)}


def measure_schemas(rows: list[dict[str, Any]], vocabulary: Vocabulary, engine: str = "llguidance") -> dict[str, Any]:
    outcomes = []
    for row in rows:
        if takes_format_as_annotation(row):
            continue
        outcomes.append(outcome := run_schema(row, vocabulary, engine))
        if not outcome.passes:
            counts = f"{outcome.num_rejected_valid} valid rejected, {outcome.num_accepted_invalid} invalid accepted"
            print(f"{row['id']}: {outcome.refusal or counts}", flush=True)
    return {
        "schemas": len(outcomes),
        "passing": sum(o.passes for o in outcomes),
        "accepted_invalid": sum(o.num_accepted_invalid for o in outcomes),
        "rejected_valid": sum(o.num_rejected_valid for o in outcomes),
        "refused": sum(bool(o.refusal) for o in outcomes),
        "skipped": len(rows) - len(outcomes),
        "masks_alone": sum(o.passes and not o.needs_check and not o.num_stopped_by_check for o in outcomes),
        # Schemas whose mask claimed to be exact and was not.
        "leaking_masks": sum(bool(o.num_stopped_by_check) and not o.needs_check for o in outcomes),
        "compile_ms": median_and_p99([o.compile_ms for o in outcomes if not o.refusal]),
        "mask_us": median_and_p99([us for o in outcomes for us in o.mask_us]),
    }


def measure_tools(tools: list[dict[str, Any]], vocabulary: Vocabulary) -> dict[str, Any]:
    start = time.perf_counter()
    functions = [tool["function"] for tool in tools]
    schemas = {f["name"]: Schema(f.get("parameters") or {}, arguments=True) for f in functions}
    writer = GuidanceWriter(vocabulary)
    calls = [f"{writer.literal(name + ' ')} {writer.value(s)}" for name, s in schemas.items() if s.is_satisfiable]
    writer.compile(" | ".join(calls)).mask()
    return {
        "tools": len(tools),
        "callable": len(calls),
        "need_check": sum(schema.needs_check for schema in schemas.values()),
        "compile_ms": round((time.perf_counter() - start) * 1e3, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--tokenizer", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--engine", default="llguidance", choices=["llguidance", "outlines"])
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every Nth line")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    vocabulary = Vocabulary(tokenizer.backend_tokenizer, [tokenizer.eos_token_id], len(tokenizer))
    rows = [json.loads(line) for line in options.file.read_bytes().splitlines() if line.strip()][:: options.every]
    if rows and "tools" in rows[0]:
        print(json.dumps({r.get("server", i): measure_tools(r["tools"], vocabulary) for i, r in enumerate(rows)}))
    else:
        print(json.dumps(measure_schemas(rows, vocabulary, options.engine)))


if __name__ == "__main__":
    main()
