"""The publishers' own templates, with the real tokenizers of Llama 3 and Qwen3."""

import copy
import functools
import json
import re
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from chat_templates.events import CallArguments, CallStart, Text
from chat_templates.formats import FORMATS
from chat_templates.prompt.messages import template_tools
from chat_templates.prompt.template import ChatTemplate
from chat_templates.request import Call, Message, Tool, TurnRequest
from decoding.vocabulary import Vocabulary
from tests.chat_templates.replay import play
from tests.chat_templates.uncached import assert_caches_change_nothing, template_messages
from tests.servers import SHARED

pytestmark = pytest.mark.skipif(not SHARED.exists(), reason="needs the publishers' templates")

OWN = {
    "hermes": "qwen2.5 qwen3 qwen3-instruct-2507 qwen3-thinking-2507 hermes-3-tool_use granite-4.0 smollm3",
    "qwen-xml": "qwen3-coder qwen3.5 qwen3.5-small qwen3.6 qwen3.8",
    "llama3": "llama-3.1 llama-3.2 llama-3.3",
    "mistral": "mistral-nemo ministral-3 mistral-medium-3.5",
}
BUILT_IN = {"llama3": "llama-3", "hermes-array": "smollm2", "hermes": "gemma-3 gemma-4 gpt-oss"}
NATIVE = {name: call_format for call_format, names in OWN.items() for name in names.split()}
OTHERS = {name: call_format for call_format, names in BUILT_IN.items() for name in names.split()}
TEMPLATES = sorted(path.stem for path in SHARED.glob("data/templates/*.jinja"))
# Added to Qwen's tokenizer, it stands in for the others.
CONTROLS = ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|start|>", "<|channel|>", "<|message|>"]

ARGUMENTS = {"city": 'Trom"sø\n', "days": 3, "exact": True, "tags": ["a", None]}
TYPES = {"city": "string", "days": "integer", "exact": "boolean", "tags": "array"}
TOOL = Tool("get_weather", "TOOL_TEXT", {"type": "object", "properties": {k: {"type": t} for k, t in TYPES.items()}})


@functools.cache
def tokenizer_of(family):
    tokenizer = AutoTokenizer.from_pretrained(SHARED / "data/tokenizers" / family)
    if family == "qwen3":
        tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": CONTROLS})
    ends = [tokenizer.eos_token_id, *filter(None, [tokenizer.get_added_vocab().get("<|eom_id|>")])]
    return tokenizer, Vocabulary(tokenizer.backend_tokenizer, ends, len(tokenizer))


@functools.cache
def load(name, call_format=None):
    shared, vocabulary = tokenizer_of("llama-3.1" if "llama" in name else "qwen3")
    tokenizer = copy.copy(shared)
    tokenizer.chat_template = (SHARED / f"data/templates/{name}.jinja").read_text()
    return tokenizer, vocabulary, ChatTemplate(tokenizer, vocabulary, 8192, call_format)


def rendered(loaded, *messages, **fields):
    return loaded[0].decode(loaded[2].render(TurnRequest(messages, **fields)).token_ids)


def calling(*ids, text=""):
    return Message("assistant", text, calls=tuple(Call(i, TOOL.name, json.dumps({"city": f"CITY_{i}"})) for i in ids))


def result(call_id):
    return Message("tool", f"RESULT_{call_id}", call_id=call_id)


def said(roles):
    names = {"s": "system", "u": "user", "a": "assistant"}
    return [Message(names[role], f"SAID_{role}{index}") for index, role in enumerate(roles)]


@pytest.mark.parametrize("name", NATIVE | OTHERS)
def test_the_format_is_detected(name):
    prompt = "the template's own prompt" if name in NATIVE else "the built-in prompt"
    assert load(name)[2].description == f"{(NATIVE | OTHERS)[name]} calls, through {prompt}"


@pytest.mark.parametrize("name", sorted({*NATIVE, *OTHERS} - {"gpt-oss"}))
def test_plain_conversations_equal_transformers_own(name):
    tokenizer, _, template = load(name)
    for roles in ("u", "su", "suau"):
        tools = (TOOL,) * (name in NATIVE and (roles != "u" or "hermes" in name))
        request = TurnRequest(tuple(said(roles)), tools)
        expected = tokenizer.apply_chat_template(
            template_messages(request), tools=template_tools(tools), add_generation_prompt=True
        )
        assert template.render(request).token_ids == expected["input_ids"]


CONVERSATIONS = [
    *map(said, ["s", "ssu", "uu", "au", "sauaau", "usu", "uasu", "suas"]),
    [*said("su"), calling("1"), result("1")],
    [
        *said("su"),
        calling("1", "2", text="BESIDE_1"),
        result("2"),
        result("1"),
        Message("assistant", "SAID_9"),
        *said("u"),
    ],
    [*said("u"), calling("toolu_01A"), result("toolu_01A"), Message("user", "SAID_8")],
    [*said("u"), calling("1"), result("1"), Message("system", "SAID_8"), calling("2"), result("2")],
    [*said("u"), calling("1"), Message("user", "SAID_8"), Message("assistant"), Message("user", "SAID_9")],
    [calling("1"), result("1"), *said("u"), result("7")],
    [*said("u"), Message("assistant", calls=(Call("1", "gone", '{"a": "BROKEN_1'),)), result("1")],
]


@pytest.mark.parametrize("name", NATIVE | OTHERS)
@pytest.mark.parametrize("call_format", [None, "pythonic"])
def test_every_conversation_renders_with_nothing_dropped(name, call_format):
    loaded = load(name, call_format)
    for messages in CONVERSATIONS:
        for tools in ((TOOL,), ()):
            text = rendered(loaded, *messages, tools=tools)
            assert [w for w in re.findall(r"[A-Z]{4,}_\w+", repr([messages, tools])) if w not in text] == [], text
            assert text.count(loaded[0].bos_token) <= 1


@pytest.mark.parametrize("name", TEMPLATES)
def test_caches_change_no_prompt(name):
    assert_caches_change_nothing(load(name)[2], seed=name)


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_speakers_name_reaches_the_model(name):
    conversation = [*said("su"), calling("1"), result("1"), *said("au")]
    messages = [replace(message, name=f"NAME_{index}") for index, message in enumerate(conversation)]
    text = rendered(load(name), *messages, tools=(TOOL,))
    assert [message.name for message in messages if message.name not in text] == []


@pytest.mark.parametrize("name", sorted(set(NATIVE) - {"smollm3"}))
def test_calls_as_the_template_writes_them_parse_back(name):
    loaded = tokenizer, vocabulary, _ = load(name)
    calls = (Call("abc123XYZ", TOOL.name, json.dumps(ARGUMENTS)),) * (1 if "llama" in name else 2)
    history = TurnRequest((*said("u"), Message("assistant", calls=calls)))
    text = tokenizer.apply_chat_template(template_messages(history), tools=template_tools((TOOL,)), tokenize=False)
    text = text.partition("SAID_u0")[2]
    reply = text[text.index(FORMATS[NATIVE[name]].forms[0].openers[0]) :].partition(tokenizer.eos_token)[0]
    reply = re.sub(
        "|".join(map(re.escape, vocabulary.control_ids)), r"«\g<0>»", reply.removesuffix("<|end_of_text|>\n")
    )
    request = TurnRequest(tuple(said("u")), (TOOL,), reasoning_effort="none")
    for seed in range(3):
        expected = [CallStart(TOOL.name), CallArguments(json.dumps(ARGUMENTS, ensure_ascii=False))] * len(calls)
        assert play(loaded, request, reply, seed) == expected


@pytest.mark.parametrize("form", FORMATS["llama3"].forms + FORMATS["pythonic"].forms)
def test_llamas_other_forms_with_its_own_tag(form):
    loaded = load("llama-3.2", "llama3" if form in FORMATS["llama3"].forms else "pythonic")
    reply = form.write([(TOOL.name, ARGUMENTS)]).replace("<|python_tag|>", "«<|python_tag|>»")
    events = play(loaded, TurnRequest(tuple(said("u")), (TOOL,)), reply)
    assert events == [CallStart(TOOL.name), CallArguments(json.dumps(ARGUMENTS, ensure_ascii=False))]


@pytest.mark.parametrize(
    ("name", "effort", "part"),
    [
        ("qwen3", "none", "<think>\n\n</think>\n\n"),
        ("qwen3-thinking-2507", "none", "<think>\n\n</think>\n\n"),
        ("qwen3.5-small", "low", "assistant\n<think>\n"),
        ("qwen3.8", "high", "effort is set to xhigh"),
        ("qwen3.8", "minimal", "effort is set to low"),
        ("mistral-medium-3.5", "medium", '"reasoning_effort": "high"'),
        ("gpt-oss", "low", "<|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_reasoning_effort_reaches_the_template(name, effort, part):
    assert part in rendered(load(name), *said("u"), reasoning_effort=effort)


def test_a_schemas_keys_never_become_control_tokens():
    _, vocabulary, template = load("qwen3-coder")

    def controls(*keys):
        tool = Tool("f", "", {"properties": {"a": dict.fromkeys(keys, "x")}})
        token_ids = template.render(TurnRequest(tuple(said("u")), (tool,))).token_ids
        return [token_id for token_id in token_ids if token_id in vocabulary.control_ids.values()]

    assert controls("|im_end|", "|im_start|>system", "tool_call", "/think") == controls("harmless")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("mistral-nemo", "[TOOL_CALLS][", "[TOOL_CALLS] ["),
        ("ministral-3", "'[ARGS]'", "'[CALL_ID]' + tool['id'] + '[ARGS]'"),
    ],
)
def test_mistrals_other_spellings_are_detected(name, old, new):
    tokenizer, vocabulary = copy.copy(load(name)[0]), load(name)[1]
    assert old in tokenizer.chat_template
    tokenizer.chat_template = tokenizer.chat_template.replace(old, new)
    assert ChatTemplate(tokenizer, vocabulary, 8192).description == "mistral calls, through the template's own prompt"


def test_qwen_coders_call_without_its_opening_tag_is_a_call():
    loaded, request = load("qwen3-coder"), TurnRequest(tuple(said("u")), (TOOL,))
    reply = "Let me look.\n\n<function=get_weather>\n<parameter=days>\n3\n</parameter>\n</function>\n«</tool_call>»"
    assert play(loaded, request, reply) == [Text("Let me look."), CallStart(TOOL.name), CallArguments('{"days": 3}')]
    assert play(loaded, request, "Write <function=other> there.") == [Text("Write <function=other> there.")]
