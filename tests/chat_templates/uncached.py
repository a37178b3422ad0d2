"""The reference for the prompt caches: transformers' renderer and one call of the tokenizer, on seeded requests."""

import copy
import json
import random
from dataclasses import replace
from types import SimpleNamespace

from chat_templates.prompt.cache import PromptCache
from chat_templates.prompt.messages import arranged_messages, as_template_message
from chat_templates.request import Call, JsonAnswer, Message, RequestError, Tool, TurnRequest

WORDS = [
    *[
        "the",
        "a",
        "weather",
        "in",
        "Oslo",
        "it's",
        "of",
        "and",
        "12345",
        "3.5",
        "é",
        "e\u0301",
        "世界",
        "🙂",
        '"}',
        "'",
    ],
    *["\n", "\n\n", "  ", "\t", "<", "[", "<|im_end|>", "<|eot_id|>", "<think>", "</think>", "<tool_call>", "{{ x }}"],
]


def template_messages(request):
    return [as_template_message(message) for message in arranged_messages(request)]


def without_caches(template):
    plain, escaper, renderer = copy.copy(template), template._escaper, template._renderer
    plain._cache = PromptCache(0)
    plain._renderer = SimpleNamespace(
        render=lambda messages, catalog, options, _: renderer.render_plain(messages, catalog and catalog.tools, options)
    )
    plain._encoder = SimpleNamespace(encode=lambda text, _: escaper._vocabulary.encode(escaper.for_tokenizer(text)))
    return plain


def outcome(template, request):
    try:
        return template.render(request)
    except RequestError as error:
        return str(error)


def assert_caches_change_nothing(template, seed, num_conversations=4):
    plain, prompts = without_caches(template), []
    for request in requests(random.Random(seed), num_conversations):
        prompts.append(outcome(template, request))
        assert prompts[-1] == outcome(plain, request)
    assert sum(not isinstance(prompt, str) for prompt in prompts) > len(prompts) // 2


def random_text(rng, lengths=(0, 3, 12, 150)):
    return "".join(rng.choice([" ", " ", ""]) + rng.choice(WORDS) for _ in range(rng.choice(lengths)))


def requests(rng, num_conversations):
    """Growing conversations on catalogs that differ only a little, with options and system prompts that change."""
    tools = tuple(_tool(rng, f"tool_{index}") for index in range(3))
    catalogs = [tools, tools, tools[::-1], (*tools[:2], replace(tools[2], description="Other.")), ()]
    for _ in range(num_conversations):
        messages = [Message("system", random_text(rng))] * (rng.random() < 0.6)
        for _ in range(4):
            messages.append(Message("user", random_text(rng), name=rng.choice(["", "", "Ada"])))
            yield _request(rng, messages, rng.choice(catalogs))
            arguments = json.dumps({"text": random_text(rng), "count": rng.choice([1, 1.0, True])})
            calls = tuple(Call(f"id{rng.getrandbits(24):07x}", "tool_0", arguments) for _ in range(rng.randrange(3)))
            messages.append(Message("assistant", random_text(rng), random_text(rng, (0, 9)), calls))
            messages += [Message("tool", random_text(rng), call_id=call.id) for call in calls[::-1]]
            yield _request(rng, messages, rng.choice(catalogs))


def _request(rng, messages, tools):
    variations = [
        *[{}] * 4,
        {"reasoning_effort": rng.choice(["none", "low", "high"])},
        {"template_options": {rng.choice(["tools_in_user_message", "enable_thinking"]): rng.random() < 0.5}},
        {"adds_generation_prompt": False},
        {"continues_last_message": messages[-1].role == "assistant"},
        {"answer": JsonAnswer({"type": "object"})},
    ]
    return TurnRequest(tuple(messages), tools, **rng.choice(variations))


def _tool(rng, name):
    properties = {
        "text": {"type": "string", "description": random_text(rng), "enum": ["a b", "<think>"]},
        "count": {"type": "integer", "description": random_text(rng, (9,)), "default": 1},
        "tags": {"type": "array", "description": "Tags.", "items": {"type": "object", "properties": {"k": {}}}},
    }
    return Tool(name, random_text(rng), {"type": "object", "properties": properties, "required": ["text"]})
