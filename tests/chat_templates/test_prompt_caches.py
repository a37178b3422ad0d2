import copy
import datetime
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

from chat_templates.prompt import template as template_module
from chat_templates.prompt.cache import PromptCache
from chat_templates.prompt.template import ChatTemplate
from chat_templates.request import Message, RequestError, Tool, TurnRequest
from decoding.vocabulary import Vocabulary
from tests.chat_templates.uncached import assert_caches_change_nothing, outcome, random_text, requests, without_caches

TOOLS = tuple(Tool(name, f"Use {name} to look up the weather in a city. " * 40) for name in ("first", "second"))
# With this, the probes find that the template shows tools and calls, so the tools reach it.
SHOWS_CALLS = (
    "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
    "<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}{% endfor %}{{ tools | tojson }}"
)


def asking(text, **options):
    return TurnRequest((Message("user", text),), TOOLS, template_options=options)


@pytest.fixture
def with_source(load):
    def with_source(source):
        tokenizer, vocabulary, _ = load("smollm")
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = SHOWS_CALLS + source
        template = ChatTemplate(tokenizer, vocabulary, 8192)
        assert template.description.endswith("the template's own prompt")
        return template

    return with_source


@pytest.mark.parametrize("name", ["granite", "smollm", "thinker"])
def test_caches_change_no_prompt(load, name):
    assert_caches_change_nothing(load(name)[2], seed=0, num_conversations=12)


@pytest.mark.parametrize(
    "source",
    [
        "{% for t in tools or [] %}{{ messages[0].content }}{% endfor %}",
        "LOOP{{ messages[0].content }}{{ option }}{{ loop.last }}END",
        "{% macro f() %}{{ option }}{% endmacro %}{% macro g() %}{{ f() }}{% endmacro %}LOOP{{ g() }}END",
        "{% macro f() %}{{ option }}{% endmacro %}{% set g = f %}LOOP{{ g() }}END",
        "{% macro f() %}{{ option }}{% endmacro %}{% for option in [0] %}LOOP{{ f() }}END{% endfor %}",
        "{% macro f() %}a{% endmacro %}{% if option %}{% macro f() %}b{% endmacro %}{% endif %}LOOP{{ f() }}END",
        "{% macro f() %}LOOP{{ caller() }}END{% endmacro %}{% call f() %}{{ option }}{% endcall %}",
        "{% set ns = namespace(s=messages[0].content) %}LOOP{% set ns.s = ns.s ~ t.function.name %}END{{ ns.s }}",
        "{% set ns = namespace() %}LOOP{% set ns.x = tools | map(attribute='type') %}END{{ (ns.x or []) | list }}",
        "{% set a = namespace(n=0) %}{% set b = a if option else namespace(n=0) %}"
        "LOOP{% set a.n = a.n + 1 %}{{ b.n }}END{{ a.n }}{{ b.n }}",
        "{% set comma = joiner() %}LOOP{{ comma() }}END{{ comma() }}",
        "{% for m in messages %}LOOP{{ m.content }}{% break %}END{{ loop.index }}{% endfor %}",
        "{% set tools = (tools or [])[:2 if option else 1] %}LOOP{{ t }}END{{ tools | tojson }}",
        "LOOP{{ late }}END{% set late = 1 %}{% set tools = none %}",
        "{{ tools | tojson(indent=2 if option else 1) }}",
    ],
)
def test_a_loop_over_tools_follows_all_that_it_reads_and_changes(with_source, source):
    source = source.replace("LOOP", "{% if tools %}{% for t in tools %}").replace("END", "{% endfor %}{% endif %}")
    template = with_source(source)
    plain = without_caches(template)
    for request in [asking(text, option=option, late=text) for text in "ab" for option in (0, 1, 1.0, True, "1")] * 2:
        assert template.render(request) == plain.render(request)


def test_a_loop_that_reads_the_date_follows_it(with_source, monkeypatch):
    template = with_source("{% if tools %}{% for t in tools %}{{ strftime_now('%Y') }}{% endfor %}{% endif %}")
    for year in (2030, 2031):
        clock = type("Clock", (), {"now": datetime.datetime(year, 1, 1).replace})
        monkeypatch.setattr(chat_template_utils, "datetime", clock)
        assert template.decode_raw(template.render(asking("Hi")).token_ids).endswith(f"{year}{year}")


@pytest.mark.parametrize(
    "expression",
    ["messages.append(1)", "messages[0].update(a=1)", "''.__class__.mro()", "_catalog_memo._cache.find(1, 2)"],
)
def test_the_sandbox_still_holds(with_source, expression):
    with pytest.raises(RequestError, match="unsafe"):
        with_source("{% if option %}{{ " + expression + " }}{% endif %}").render(asking("Hi", option=True))


def small_tokenizer(normalizer, pre_tokenizer, strips):
    """Trained on the tests' own words, so that it merges across whatever its pre-tokenizer leaves joined."""
    rng, backend = random.Random(0), Tokenizer(models.BPE(byte_fallback=True))
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=400, show_progress=False)
    backend.train_from_iterator([random_text(rng) for _ in range(200)], trainer)
    backend.add_special_tokens([AddedToken("<|im_end|>", **strips), AddedToken("<|im_start|>", **strips)])
    source = "{% for m in messages %}<|im_start|> {{ m.content }} <|im_end|>\n{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=source)


@pytest.mark.parametrize("strips", [{}, {"lstrip": True}, {"rstrip": True}, {"single_word": True}])
@pytest.mark.parametrize(
    ("normalizer", "pre_tokenizer"),
    [
        (None, pre_tokenizers.Metaspace(prepend_scheme="first")),
        (None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
        (None, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)),
        (normalizers.Strip(), pre_tokenizers.ByteLevel(add_prefix_space=False)),
        (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.NFKC()]), pre_tokenizers.Metaspace()),
    ],
)
def test_text_is_cut_only_where_the_tokenizer_allows(normalizer, pre_tokenizer, strips):
    tokenizer = small_tokenizer(normalizer, pre_tokenizer, strips)
    tokenizer.backend_tokenizer.decoder = decoder_for(pre_tokenizer)
    vocabulary = Vocabulary(tokenizer.backend_tokenizer, [tokenizer.eos_token_id], len(tokenizer))
    assert_caches_change_nothing(ChatTemplate(tokenizer, vocabulary, 8192), seed=0, num_conversations=1)


def decoder_for(pre_tokenizer):
    if isinstance(pre_tokenizer, pre_tokenizers.ByteLevel):
        return decoders.ByteLevel()
    return decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])


def test_known_tools_and_history_are_not_worked_on_again_but_under_another_key(with_source, monkeypatch):
    template = with_source("{% if tools %}{% for t in tools %}{{ t | tojson }}{% endfor %}{% endif %}")
    worked_on = []

    def spy(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: worked_on.append(repr(a[0])) or original(*a, **k))

    spy(template._escaper, "escape")
    spy(template._escaper, "for_tokenizer")
    spy(chat_template_utils.json, "dumps")

    def work(request, scope):
        worked_on.clear()
        template.render(request, scope)
        return "".join(worked_on)

    assert "weather" in work(asking("Hello there."), "a")
    assert work(asking("Hello there."), "a") == "{}"
    assert "weather" in work(asking("Hello there."), "b")


def test_a_new_turn_tokenizes_little_more_than_its_new_text(load, monkeypatch):
    _, vocabulary, template = load("granite")
    history = tuple(
        Message(role, f"Note {i} is about the weather. " * 9) for i in range(30) for role in ("user", "tool")
    )
    template.render(TurnRequest(history, TOOLS))
    texts, encode_batch = [], vocabulary.encode_batch
    monkeypatch.setattr(vocabulary, "encode_batch", lambda batch: texts.extend(batch) or encode_batch(batch))
    template.render(TurnRequest((*history, Message("user", "What is new?")), TOOLS))
    assert "What is new?" in "".join(texts) and len("".join(texts)) < 500


def test_threads_share_a_cache_that_keeps_evicting(load, monkeypatch):
    monkeypatch.setattr(template_module, "_CACHE_BYTES", 40_000)
    template = ChatTemplate(*load("granite")[:2], 8192)
    batch = list(requests(random.Random(1), 4))
    with ThreadPoolExecutor(8) as pool:
        prompts = list(pool.map(lambda request: outcome(template, request), batch))
    assert prompts == [outcome(without_caches(template), request) for request in batch]


def test_the_cache_counts_keys_and_nested_values_against_its_bytes():
    cache = PromptCache(25_000)
    cache.store("", Message("user", "x" * 10_000), "small")
    cache.store("", "second", [{"text": "y" * 10_000}])
    cache.store("", "too large", "z" * 25_000)
    assert cache.find("", Message("user", "x" * 10_000)) == "small" and cache.find("", "too large") is None
    cache.store("", "third", b"z" * 10_000)
    assert cache.find("", "second") is None and cache.find("", "third")
