"""A byte-level BPE tokenizer, trained on the spot on the Python source that is installed.

Masks cost what they do with a real vocabulary only if the tokens are as many and as varied. The
training text holds none of the benchmark's prompts or replies.
"""

import itertools
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from decoding.vocabulary import Vocabulary

END_TOKEN = "<|im_end|>"
_CONTROL_TOKENS = ["<|im_start|>", END_TOKEN, "<tool_call>", "</tool_call>", "<|python_tag|>"]
# Words with the character before them, up to three digits, runs of punctuation, and white space.
_PIECES = r"[^\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s+"
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEXT_BYTES_PER_TOKEN = 500


def train_tokenizer(num_tokens: int) -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(_PIECES), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=num_tokens,
        special_tokens=_CONTROL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=32,
        show_progress=False,
    )
    tokenizer.train_from_iterator(_texts(num_tokens * _TEXT_BYTES_PER_TOKEN), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END_TOKEN, chat_template=_CHATML)


def vocabulary_of(tokenizer: Any) -> Vocabulary:
    return Vocabulary(tokenizer.backend_tokenizer, [tokenizer.eos_token_id], len(tokenizer))


def _texts(num_bytes: int) -> Iterator[str]:
    standard = Path(sysconfig.get_path("stdlib"))
    folders = ((standard, "*.py"), (standard, "*/*.py"), (Path(torch.__file__).parent, "**/*.py"))
    for path in itertools.chain.from_iterable(sorted(folder.glob(pattern)) for folder, pattern in folders):
        text = path.read_text("utf-8", errors="replace")
        yield text
        if (num_bytes := num_bytes - len(text)) <= 0:
            return
