"""A checkpoint of Llama-3.1-8B's shape, without weights. Nothing is downloaded."""

from pathlib import Path

from tokenizers import Tokenizer
from transformers import AutoConfig, PreTrainedTokenizerFast

from benchmarks.gpu.shape import LLAMA_8B_SHAPE
from benchmarks.gpu.tokenizer import END_TOKEN, train_tokenizer

_MAX_LENGTH = 8192
# Training takes about 20 s of CPU, so the result is kept for the next run.
_TRAINED = Path(__file__).parents[2] / "build" / "serving-tokenizer.json"
# Laid out like Llama 3.1's: the tools are indented JSON in the first user message, and a call is bare JSON.
_TEMPLATE = (
    "{% set first = messages | selectattr('role', 'equalto', 'user') | first %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if tools and m is sameas first %}"
    'To use one of these functions, reply with {"name": its name, "parameters": its arguments}.\n\n'
    "{% for tool in tools %}{{ tool | tojson(indent=4) }}\n\n{% endfor %}"
    "{% endif %}"
    "{{ m.content | trim }}"
    "{% for call in m.tool_calls %}"
    '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}'
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_checkpoint(folder: Path) -> Tokenizer:
    if not _TRAINED.exists():
        _TRAINED.parent.mkdir(exist_ok=True)
        train_tokenizer(LLAMA_8B_SHAPE["vocab_size"]).backend_tokenizer.save(str(_TRAINED))
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(_TRAINED), eos_token=END_TOKEN, chat_template=_TEMPLATE)
    tokenizer.save_pretrained(folder)
    fields = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "dtype": "bfloat16"}
    config = AutoConfig.for_model("llama", max_position_embeddings=_MAX_LENGTH, **fields, **LLAMA_8B_SHAPE)
    config.save_pretrained(folder)
    return tokenizer.backend_tokenizer
