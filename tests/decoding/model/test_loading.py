"""Checkpoints as publishers lay them out."""

import copy
import json
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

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
