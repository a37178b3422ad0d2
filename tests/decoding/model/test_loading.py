"""Checkpoints as publishers lay them out."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from decoding.model.config import context_length
from decoding.model.description import describe_model
from decoding.model.load import ModelLoader
from decoding.model.settings import ModelSettings
from tests.models import GRANITE, tiny_model


def test_missing_weights_are_refused_and_tied_ones_are_not(tmp_path):
    tiny_model(500, tie_word_embeddings=True).save_pretrained(tmp_path)
    loader = ModelLoader(ModelSettings(str(tmp_path), "cpu", kv_cache_bytes=2**16))
    assert loader.load_runner(500).runner.num_pages == 64
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, tmp_path / "other", {"format": "pt"})
    (tmp_path / "other").replace(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks 1 of .* model\.layers\.1\.mlp\.up_proj"):
        loader.load_runner(500)


def test_yarn_extends_the_context_and_a_processors_template_is_found(tokenizer, tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16384, "rope_theta": 1e4}
    tiny_model(500, "qwen2", rope_parameters=rope).save_pretrained(tmp_path)
    bare = copy.copy(tokenizer)
    bare.chat_template = None
    bare.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no chat template"):
        describe_model(ModelSettings(str(tmp_path)))
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": tokenizer.chat_template}))
    description = describe_model(ModelSettings(str(tmp_path)))
    assert (description.max_length, description.tokenizer.chat_template) == (65536, tokenizer.chat_template)


@pytest.mark.slow
def test_a_model_is_described_without_torch():
    program = f"""
import sys
sys.modules["torch"] = None
from decoding.model.config import context_length
from decoding.model.description import describe_model
from decoding.model.settings import ModelSettings
description = describe_model(ModelSettings({GRANITE!r}))
print(description.max_length, *description.end_ids, description.num_tokens, description.build_vocabulary().num_tokens)
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.stdout.split() == ["32768", "100257", "100352", "100352"], process.stderr


@pytest.mark.parametrize(
    ("asked", "card_gibibytes", "expected"),
    [
        ({}, None, (64, 256)),
        ({}, 12, (64, 512)),
        ({}, 23.6, (128, 2048)),
        ({}, 79.2, (256, 2048)),
        ({"max_num_seqs": 8, "max_step_tokens": 100}, 79.2, (8, 100)),
        ({"max_num_seqs": 1000}, 12, (1000, 1000)),
    ],
)
def test_the_steps_limits_follow_the_card_unless_they_are_given(asked, card_gibibytes, expected):
    assert ModelSettings("any", **asked).step_limits(card_gibibytes and int(card_gibibytes * 2**30)) == expected


@pytest.mark.parametrize(
    ("rope", "expected"),
    [
        ({"rope_type": "linear", "factor": 2.5}, 10240),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}, 4096),
        ({"rope_type": "dynamic", "factor": 2.0}, 4096),  # past this, one request would change the others' angles
    ],
)
def test_rope_scaling_sets_the_context(rope, expected):
    config = AutoConfig.for_model("llama", max_position_embeddings=4096, rope_parameters=rope | {"rope_theta": 1e4})
    assert context_length(config, None) == expected


def test_gemmas_limit_already_includes_its_scaling():
    rope = {"rope_type": "linear", "factor": 8.0}
    assert context_length(AutoConfig.for_model("gemma3_text", rope_scaling=rope), None) == 131072


@pytest.mark.parametrize(("marker", "expected"), [("[INST]", ["get", "Weather"]), ("<other>", ["getWeather"])])
def test_only_a_tekken_tokenizer_gets_its_regex_corrected(marker, expected, tmp_path):
    names = map(str, range(131072))  # transformers looks only at large vocabularies
    backend = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    steps = [pre_tokenizers.Split(" ", "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    backend.add_special_tokens([marker])
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template="{{ messages }}").save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral", "transformers_version": "4.43.0"}))
    loaded = describe_model(ModelSettings(str(tmp_path))).tokenizer.backend_tokenizer
    assert [word for word, _ in loaded.pre_tokenizer.pre_tokenize_str("getWeather")] == expected


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_length": 2**20}, "the model's limit is 131072"),
        ({"max_length": 2**16, "kv_cache_bytes": 2**20}, r"65536 tokens take 0\.50 GiB"),
        ({"kv_cache_bytes": 2**50}, "lower --kv-cache-memory-bytes"),
        ({"cpu_mode": "int8", "dtype": "float16"}, "int8 needs"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_the_download(settings, cause, tmp_path):
    save_llama_config(tmp_path, num_hidden_layers=2, vocab_size=100, intermediate_size=64)
    with pytest.raises(ValueError, match=cause):
        ModelLoader(ModelSettings(str(tmp_path), "cpu", **settings))


@pytest.mark.parametrize(
    ("capability", "card_gibibytes", "settings", "cause"),
    [
        ((7, 5), 24, {}, "capability 7.5"),
        ((8, 6), 12, {}, r"its weights take 14\.96 GiB"),
        ((8, 6), 24, {"max_length": 131072}, r"a KV pool of 131072 tokens takes 16\.00 GiB"),
        ((8, 6), 24, {"cpu_mode": "int8"}, "is for the CPU"),
        ((9, 0), 80, {"dtype": "float32"}, r"take 29\.92 GiB, and 8\.00 GiB of memory are free"),
    ],
)
def test_a_card_and_its_host_are_checked_before_the_download(
    capability, card_gibibytes, settings, cause, tmp_path, monkeypatch
):
    save_llama_config(tmp_path)
    monkeypatch.setattr("decoding.model.load.choose_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr("decoding.model.memory.available_bytes", lambda: 8 * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "The card")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (card_gibibytes * 2**30,) * 2)
    with pytest.raises(ValueError, match=cause):
        ModelLoader(ModelSettings(str(tmp_path), **settings))


def save_llama_config(folder, **changes):
    """Llama-3.1-8B's shape."""
    shape = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8} | changes
    AutoConfig.for_model("llama", max_position_embeddings=131072, dtype="bfloat16", **shape).save_pretrained(folder)
