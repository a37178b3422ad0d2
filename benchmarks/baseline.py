"""The plain way to get valid calls, as a server for `benchmarks.compare`: transformers' `generate` under Outlines.

    python -m benchmarks.baseline --port 8003

One request at a time. With tools, it always writes one call. Each catalog's generator is built once.
"""

import argparse
import json
import threading
from functools import cache
from typing import Any

import outlines
import uvicorn
from fastapi import FastAPI
from transformers import AutoModelForCausalLM, AutoTokenizer

from server.config.flags import DEFAULT_MODEL

_OPENING = "<tool_call>\n"


def baseline_app(name: str) -> FastAPI:
    tokenizer, network = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype="auto")
    model, app, lock = outlines.from_transformers(network, tokenizer), FastAPI(), threading.Lock()
    model.type_adapter.has_chat_template = False  # the prompt is rendered here, with its tools

    @cache
    def generator(tools: str) -> Any:
        calls = [
            {
                "type": "object",
                "properties": {"name": {"const": f["name"]}, "arguments": f["parameters"]},
                "required": ["name", "arguments"],
            }
            for f in (tool["function"] for tool in json.loads(tools) or ())
        ]
        return outlines.Generator(model, outlines.types.JsonSchema({"anyOf": calls}) if calls else None)

    @app.get("/v1/models")
    def models() -> dict[str, Any]:
        return {"data": [{"id": name}]}

    @app.post("/v1/chat/completions")
    def complete(body: dict[str, Any]) -> dict[str, Any]:
        tools = body.get("tools")
        with lock:
            prompt = tokenizer.apply_chat_template(body["messages"], tools, add_generation_prompt=True, tokenize=False)
            text = generator(json.dumps(tools))(
                prompt + _OPENING * bool(tools), max_new_tokens=body["max_tokens"], do_sample=False
            )
        if not tools:
            return {"choices": [{"message": {"content": text}}]}
        call = json.loads(text)
        return {
            "choices": [
                {"message": {"tool_calls": [{"function": call | {"arguments": json.dumps(call["arguments"])}}]}}
            ]
        }

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="one with Hermes calls")
    parser.add_argument("--port", type=int, default=8003)
    options = parser.parse_args()
    uvicorn.run(baseline_app(options.model), port=options.port, access_log=False)
