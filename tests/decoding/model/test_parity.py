"""What differs from transformers is refused from its config alone. sweep.py does this for every architecture."""

import pytest
import torch
from transformers import AutoConfig
from transformers.models.gemma2 import modeling_gemma2

from decoding.model.errors import UnsupportedModelError
from decoding.model.load import ModelLoader
from decoding.model.settings import ModelSettings
from tests.models import tiny_model

FEW_WEIGHTS = {"num_hidden_layers": 2, "vocab_size": 1000, "intermediate_size": 64}
REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    pass

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, input_ids, position_ids=None, **options):
        return super().forward(input_ids, position_ids={positions}, **options)
"""


def check(folder, model_type, **settings):
    AutoConfig.for_model(model_type, **FEW_WEIGHTS | settings).save_pretrained(folder)
    ModelLoader(ModelSettings(str(folder), "cpu", "bfloat16"))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("phimoe", {"sliding_window": 4096}),
        ("jetmoe", {}),
        ("gemma4_text", {"num_hidden_layers": 12, "num_kv_shared_layers": 6, "vocab_size_per_layer_input": 1000}),
        ("olmo", {"sliding_window": 4}),  # a key that this architecture ignores
    ],
)
def test_an_architecture_that_matches_is_accepted_and_leaves_the_random_state_alone(model_type, settings, tmp_path):
    before = torch.get_rng_state()
    check(tmp_path, model_type, **settings)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("diffllama", {}, "logits are off"),
        ("doge", {}, "DogeAttention is a kind of attention"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "logits are off"),
        ("llama", {"is_causal": False}, "not a decoder-only"),
        ("mamba", {}, "max_position_embeddings"),
        ("gpt_neo", {"num_hidden_layers": 24, "hidden_size": 64}, "attention interface"),
    ],
)
def test_an_architecture_that_differs_is_refused(model_type, settings, cause, tmp_path):
    with pytest.raises(UnsupportedModelError, match=cause):
        check(tmp_path, model_type, **settings)


def test_an_invalid_config_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "hidden_size": "wide"}')
    with pytest.raises(ValueError, match=r"config\.json is not valid"):
        ModelLoader(ModelSettings(str(tmp_path), "cpu"))


def test_a_missed_window_in_one_late_layer_is_noticed(tmp_path, monkeypatch):
    build = modeling_gemma2.Gemma2Attention.__init__

    def build_and_forget_window(self, config, layer_idx):
        build(self, config, layer_idx)
        if layer_idx == 40:
            self.sliding_window = None

    monkeypatch.setattr(modeling_gemma2.Gemma2Attention, "__init__", build_and_forget_window)
    with pytest.raises(UnsupportedModelError, match="logits are off"):
        check(tmp_path, "gemma2", num_hidden_layers=42, hidden_size=32, head_dim=16)


def test_a_model_that_ignores_which_logits_are_wanted_is_refused(tmp_path, monkeypatch):
    forward = modeling_gemma2.Gemma2ForCausalLM.forward
    monkeypatch.setattr(
        modeling_gemma2.Gemma2ForCausalLM, "forward", lambda self, logits_to_keep=0, **options: forward(self, **options)
    )
    with pytest.raises(UnsupportedModelError, match="logits are off"):
        check(tmp_path, "gemma2")


def test_remote_code_is_compared_even_under_a_verified_type(tmp_path):
    def load_remote(positions):
        config, folder = tiny_model(500).config, tmp_path / positions
        config.auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
        config.save_pretrained(folder)
        (folder / "own.py").write_text(REMOTE_CODE.format(positions=positions))
        ModelLoader(ModelSettings(str(folder), "cpu", trusts_remote_code=True))

    load_remote("position_ids")
    with pytest.raises(UnsupportedModelError, match="logits are off"):
        load_remote("None")  # counts positions from the start of the batch
