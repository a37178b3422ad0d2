"""What `tooljig serve` prints once it is ready."""

import json
import shlex

from server.config.settings import ApiSettings

_EXAMPLE_REQUEST = {
    "messages": [{"role": "user", "content": "What is the weather in Oslo?"}],
    "temperature": 0,
    "tools": [
        {
            "type": "function",
            "function": {
                "name": "get_weather",
                "description": "Get the current weather in a city.",
                "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
            },
        }
    ],
}


def print_welcome(settings: ApiSettings, host: str, port: int) -> None:
    """A key that the user gave stays out of the output, which often ends up in logs."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
    lines = [f"\nServing {settings.model_names[0]} at {url}", f"Playground: {url.removesuffix('v1')}"]
    headers = "-H 'Content-Type: application/json'"
    if settings.api_keys:
        key = settings.api_keys[0] if settings.is_key_generated else "$TOOLJIG_API_KEY"
        lines.append(
            f"API key, made for this run: {key}" if settings.is_key_generated else "Put your key in TOOLJIG_API_KEY."
        )
        headers += f' -H "Authorization: Bearer {key}"'
    body = shlex.quote(json.dumps(_EXAMPLE_REQUEST))
    print(*lines, "Try a tool call:\n", f"curl {url}/chat/completions {headers} -d {body}\n", sep="\n", flush=True)
