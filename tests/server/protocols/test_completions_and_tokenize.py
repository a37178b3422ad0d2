"""Completions, tokenizing, the trace and the metrics."""

import httpx
import pytest

from tests.servers import chunks, tool, user


def test_completions_continue_the_chat_prompt_alike(babbler):
    chat = {"messages": user("Hi <|end_of_text|>"), "max_tokens": 9, "temperature": 0}
    tokens = httpx.post(f"{babbler.root}/tokenize", json=chat).json()["tokens"]
    expected = babbler.post(chat).json()["choices"][0]["message"]["content"]
    options = {"model": "x", "max_tokens": 9, "temperature": 0, "logprobs": 2}
    whole = babbler.client.completions.create(prompt=[tokens, [5]], n=2, **options)
    assert [choice.text == expected for choice in whole.choices] == [True, True, False, False]
    assert (whole.usage.prompt_tokens, len(whole.choices[0].logprobs.top_logprobs)) == (len(tokens) + 1, 9)
    streamed = babbler.client.completions.create(prompt=tokens, stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in streamed) == expected


def test_a_control_token_comes_back_by_its_name_and_never_by_its_alias(babbler, vocabulary):
    request = {"prompt": "a", "max_tokens": 1, "logit_bias": {vocabulary.control_ids["<tool_call>"]: 100}}
    assert babbler.client.completions.create(model="x", **request).choices[0].text == "<tool_call>"
    refusal = babbler.post({"messages": user("Hi"), "grammar": "start: <other>"})
    assert refusal.json()["error"]["message"].endswith('unknown special token: "<other>"')
    for name, token_id in vocabulary.control_ids.items():
        assert vocabulary.token_bytes[token_id] in (b"", name.encode())


def test_tokenize_and_detokenize_are_inverse(babbler, tokenizer):
    text = "Tromsø <|end_of_text|> 🌱"
    reply = httpx.post(f"{babbler.root}/tokenize", json={"prompt": text}).json()
    assert reply == {"count": len(reply["tokens"]), "max_model_len": 4096, "tokens": tokenizer.encode(text)}
    assert httpx.post(f"{babbler.root}/detokenize", json=reply).json() == {"prompt": text}


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/completions", {"prompt": ""}, "prompt"),
        ("/v1/completions", {"prompt": [10**9]}, "prompt"),
        ("/v1/completions", {"prompt": "a", "echo": True}, "echo"),
        ("/v1/completions", {"prompt": ["a"] * 129}, "n"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/tokenize", {}, None),
    ],
)
def test_bad_input_is_refused(babbler, path, body, param):
    reply = httpx.post(babbler.root + path, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_the_trace_tells_how_each_token_came_about(granite):
    days = tool("get_forecast", {"properties": {"days": {"type": "integer", "maximum": 7}}, "required": ["days"]})
    request = {
        "messages": user("Get the forecast for 9 days."),
        "tools": [days],
        "temperature": 0,
        "on_conflict": "force",
    }
    plain, traced = granite.post(request).json(), granite.post(request | {"trace": True}).json()
    (choice,), (call,) = traced["choices"], plain["choices"][0]["message"]["tool_calls"]
    assert "trace" not in plain["choices"][0] and choice["logprobs"] is None
    assert call["function"]["arguments"] in "".join(entry["token"] for entry in choice["trace"])
    assert "9" in [entry["wanted"] for entry in choice["trace"]]
    assert {"forced", "drafted"} <= {entry["kind"] for entry in choice["trace"]}
    assert traced["prompt"].endswith("9 days.<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>")
    streamed = chunks(granite, request | {"trace": True})
    assert streamed[0]["prompt"] == traced["prompt"]
    assert sum(len(chunk["choices"][0].get("trace", ())) for chunk in streamed) == len(choice["trace"])


def test_metrics_and_the_log_count_a_request_without_quoting_it(babbler):
    names = ("request_success_total", "generation_tokens_total", "cut_off_calls_total", "prompt_tokens_total")
    before = [babbler.metric(name) for name in names]
    request = {"messages": user("A secret."), "tools": [tool("ring")], "tool_choice": "required", "max_tokens": 6}
    reply = babbler.post(request)
    counted = [babbler.metric(name) - start for name, start in zip(names, before, strict=True)]
    assert counted == [1, 6, 1, reply.json()["usage"]["prompt_tokens"]]
    (line,) = [line for line in babbler.log.splitlines() if reply.headers["x-request-id"] in line]
    assert "POST /v1/chat/completions 200" in line and "reply_tokens=6" in line and "secret" not in babbler.log
