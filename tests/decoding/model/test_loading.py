"""Checkpoints as publishers lay them out."""

import copy
import json

import pytest
from safetensors.torch import load_file, save_file

from decoding.model.load import load_checkpoint
from tests.models import tiny_model


def test_missing_weights_are_refused_and_tied_ones_are_not(tokenizer, tmp_path):
    tiny_model(500, tie_word_embeddings=True).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert load_checkpoint(str(tmp_path), device="cpu").max_context == 16384
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, tmp_path / "other", {"format": "pt"})
    (tmp_path / "other").replace(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks 1 of .* model\.layers\.1\.mlp\.up_proj"):
        load_checkpoint(str(tmp_path), device="cpu")


def test_yarn_extends_the_context_and_a_processors_template_is_found(tokenizer, tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16384, "rope_theta": 1e4}
    tiny_model(500, "qwen2", rope_parameters=rope).save_pretrained(tmp_path)
    bare = copy.copy(tokenizer)
    bare.chat_template = None
    bare.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no chat template"):
        load_checkpoint(str(tmp_path), device="cpu")
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": tokenizer.chat_template}))
    checkpoint = load_checkpoint(str(tmp_path), device="cpu")
    assert (checkpoint.max_context, checkpoint.tokenizer.chat_template) == (65536, tokenizer.chat_template)
