"""All that a checkpoint says apart from its weights: tokenizer, end tokens, default sampling and context length."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers.decoders import ByteLevel
from transformers import AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from decoding.model.config import context_length, read_config
from decoding.model.errors import UnsupportedModelError
from decoding.model.settings import ModelSettings
from decoding.sampling import Sampling
from decoding.vocabulary import Vocabulary

# Tokens that end a turn, and that some checkpoints leave out of their end tokens.
_TURN_ENDS = ("<|eot_id|>", "<|im_end|>", "<end_of_turn>", "<|end|>")
_LLAMA_CALL_END = "<|eom_id|>"  # no template of Llama's writes it by default


@dataclass(frozen=True)
class ModelDescription:
    tokenizer: Any  # transformers', with the chat template to use
    end_ids: frozenset[int]
    num_logits: int
    default_sampling: Sampling
    max_length: int  # of prompt and reply; a small KV cache may lower it

    @property
    def num_tokens(self) -> int:
        """The same as the vocabulary's, so that the weights can load while that is built."""
        return min(self.tokenizer.backend_tokenizer.get_vocab_size(), self.num_logits)

    def build_vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer.backend_tokenizer, self.end_ids, self.num_logits)


def describe_model(settings: ModelSettings, chat_template: str | None = None) -> ModelDescription:
    """Downloads only small files, touches no device, and works without torch."""
    config = read_config(settings)
    max_length = context_length(config, settings.max_length)
    tokenizer = _load_tokenizer(settings)
    tokenizer.chat_template = chat_template or tokenizer.chat_template or _processor_template(settings.name)
    if not tokenizer.chat_template:
        raise ValueError("it has no chat template; serve its instruction-tuned version, or give --chat-template")
    generation = _generation_config(settings.name)
    num_logits = config.get_text_config().vocab_size
    return ModelDescription(
        tokenizer, _end_ids(tokenizer, generation), num_logits, _default_sampling(generation), max_length
    )


def _load_tokenizer(settings: ModelSettings) -> Any:
    """Mistral's older Tekken tokenizers were published with a wrong regex for splitting text.

    transformers can correct it, but would also do so for Mistral models with other tokenizers, and break those.
    """
    load = partial(AutoTokenizer.from_pretrained, settings.name, trust_remote_code=settings.trusts_remote_code)
    tokenizer = load(fix_mistral_regex=False)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UnsupportedModelError("its tokenizer does not run on the `tokenizers` library; add a tokenizer.json")
    has_tekken_names = any(name.startswith(("[INST]", "<SPECIAL_")) for name in tokenizer.get_added_vocab())
    is_tekken = has_tekken_names and isinstance(tokenizer.backend_tokenizer.decoder, ByteLevel)
    return load(fix_mistral_regex=True) if is_tekken else tokenizer


def _processor_template(name: str) -> str | None:
    """Some multimodal checkpoints keep their only chat template in the processor's file."""
    try:
        return json.loads(Path(cached_file(name, "chat_template.json") or "").read_bytes()).get("chat_template")
    except OSError:
        return None


def _generation_config(name: str) -> Any:
    try:
        return GenerationConfig.from_pretrained(name)
    except OSError:  # older checkpoints keep these settings in config.json
        return GenerationConfig.from_pretrained(name, config_file_name="config.json", _from_model_config=True)


def _end_ids(tokenizer: Any, generation: Any) -> frozenset[int]:
    declared = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    names = [_LLAMA_CALL_END, *(name for name in _TURN_ENDS if name in str(tokenizer.chat_template))]
    return frozenset({*declared, tokenizer.eos_token_id, *map(tokenizer.get_added_vocab().get, names)} - {None})


def _default_sampling(generation: Any) -> Sampling:
    """The settings that the publisher wrote down, and OpenAI's defaults for the others."""
    written = generation.to_diff_dict()
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    settings = {name: written[name] for name in names if written.get(name) is not None}
    if written.get("do_sample") is False:
        settings["temperature"] = 0.0
    return Sampling(**settings)
