"""Serves a small copy of every architecture in transformers, and compares the engine's logprobs with transformers'.

Run it after upgrading transformers: python -m tests.decoding.model.sweep [MODEL_TYPE ...]
It fails if an architecture is accepted at start-up and then crashes or gives other logprobs.
"""

import collections
import gc
import random
import sys
import tempfile
import warnings

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto import modeling_auto

from decoding.job import Job
from decoding.model.layers.support import keep_text_part
from decoding.model.load import ModelLoader
from decoding.model.miniature import VOCAB_SIZE, build_miniature, damp_layers
from decoding.model.settings import ModelSettings
from decoding.sampling import Sampling
from decoding.vocabulary import Vocabulary
from tests.models import GRANITE, make_engine, run_jobs

CAUSAL_TYPES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
# For each config that has these fields: sliding windows on, and values for what some defaults leave empty.
SWITCHES = {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 20}
FILLERS = {"head_dim": 32, "num_key_value_heads": 2, "n_routed_experts": 2, "num_experts_per_tok": 2}
SETTINGS = {
    "dots1": {"n_shared_experts": 1},
    "granitemoehybrid": {"mamba_n_heads": 4, "layer_types": ["mamba", "attention"] * 3},
}
# Far quicker than the default shape, but not every config takes it.
SMALL = {"num_hidden_layers": 6, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


def small_model(model_type):
    config_class = type(AutoConfig.for_model(model_type))
    switches = {name: value for name, value in SWITCHES.items() if hasattr(config_class, name)}
    default = config_class()
    fillers = {name: value for name, value in FILLERS.items() if vars(default).get(name, 0) is None}
    auto_class = AutoModelForCausalLM if model_type in CAUSAL_TYPES else AutoModelForImageTextToText

    def build_outline(config):
        with torch.device("meta"):
            model = auto_class.from_config(config, attn_implementation="eager")
        keep_text_part(model)
        return model

    def build(shape):
        config = config_class(**switches | fillers | SETTINGS.get(model_type, {}) | shape)
        model = build_miniature(config, 10**9, build_outline)
        model(input_ids=torch.tensor([[5, 6]]))
        return model

    try:
        return build({name: value for name, value in SMALL.items() if name in vars(default)})
    except Exception:
        return build({})


def logprob_error(reference, model, vocabulary):
    """Past the window, batched, in chunks, and with a prefix from the cache."""
    damp_layers(reference)
    damp_layers(model)
    rng = random.Random(1)
    shared = rng.choices(range(3, 100), k=41)
    prompts = [shared[:kept] + rng.choices(range(3, 100), k=extra) for kept, extra in [(41, 30), (0, 2), (38, 5)]]
    jobs = [Job(prompt, 3, Sampling(seed=0, num_top_logprobs=1), ignore_end=True) for prompt in prompts]
    errors = []
    for job, result in zip(
        jobs, run_jobs(make_engine(model, vocabulary, 2**28, max_step_tokens=32), jobs), strict=True
    ):
        assert result.error is None, result.error
        logits = reference(input_ids=torch.tensor([job.prompt_ids + result.token_ids[:-1]])).logits
        expected = logits[0, -3:].log_softmax(-1)[range(3), result.token_ids]
        errors.append((torch.tensor([p.chosen for p in result.logprobs]) - expected).abs().max() / logits.std())
    return float(torch.stack(errors).max())


def judge(model_type, vocabulary):
    """A verdict, and its reason."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            reference = small_model(model_type)
            reference.save_pretrained(folder)
        except Exception as error:
            return "not built", error
        try:
            loader = ModelLoader(ModelSettings(folder, "cpu"))
        except ValueError as error:
            return "refused", error
        try:
            error = logprob_error(reference, loader.load_model(), vocabulary)
        except Exception as error:
            return "wrong", repr(error)
    return "equal" if error < 2e-3 else "wrong", f"off by {error:.0e}"


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    vocabulary = Vocabulary(AutoTokenizer.from_pretrained(GRANITE).backend_tokenizer, [0], VOCAB_SIZE)
    gc.freeze()
    counts = collections.Counter()
    for model_type in sys.argv[1:] or CAUSAL_TYPES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        verdict, reason = judge(model_type, vocabulary)
        counts[verdict] += 1
        print(f"{model_type:30} {verdict:10}", " ".join(str(reason).split())[-150:], flush=True)
    print(dict(counts))
    sys.exit(counts["wrong"] > 0)


if __name__ == "__main__":
    main()
