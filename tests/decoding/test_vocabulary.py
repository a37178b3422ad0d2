import json
import random

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from decoding.constraints.llguidance_engine.matcher import Matcher
from decoding.vocabulary import Vocabulary


def test_added_html_tags_are_text_as_in_gemma_and_other_tags_are_not():
    names = ["<eos>", "<b>", "<tool_call>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_tokens([AddedToken(name, special=name == "<eos>") for name in names[:3]])
    vocabulary = Vocabulary(tokenizer, [0], len(names))
    assert vocabulary.encode("a<b>") == tokenizer.encode("a<b>").ids and 2 not in vocabulary.encode("<tool_call>")
    matcher = Matcher.compile("start: /.*/", vocabulary)
    assert (matcher.allows(1), matcher.allows(2), vocabulary.token_bytes[1]) == (True, False, b"<b>")


def test_the_names_that_a_grammar_can_probe_are_only_text_in_a_prompt(vocabulary):
    token_id = vocabulary.control_ids["<tool_call>"]
    probed = vocabulary.grammar_tokenizer.decode_bytes([token_id]).removeprefix(b"\xff").decode()
    assert probed.endswith(f":{token_id}>") and token_id not in vocabulary.encode(probed)
    assert vocabulary.encode(vocabulary.alias("<tool_call>")) == [token_id]


def sentencepiece(normalizer, pre_tokenizer, strips):
    merges = [("▁", "a"), ("▁", "▁"), ("▁a", "b")]
    names = ["<eos>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, merges, byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *[decoders.Strip(" ", 1)] * strips]
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def byte_level(normalizer, adds_space):
    merges = [("Ġ", "a"), ("Ġa", "b")]
    names = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, merges))
    tokenizer.normalizer, tokenizer.decoder = normalizer, decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=adds_space)
    return tokenizer


MARK_SPACES = normalizers.Replace(" ", "▁")
TOKENIZERS = {
    "like Qwen's": lambda: byte_level(normalizers.NFC(), False),
    "lossy": lambda: byte_level(normalizers.Sequence([normalizers.NFKC(), normalizers.Strip()]), True),
    "like Llama 2's": lambda: sentencepiece(normalizers.Sequence([normalizers.Prepend("▁"), MARK_SPACES]), None, True),
    "like Mistral's": lambda: sentencepiece(normalizers.NFKC(), pre_tokenizers.Metaspace("▁", "first", False), True),
    "like Gemma's": lambda: sentencepiece(MARK_SPACES, pre_tokenizers.Split(" ", "merged_with_previous"), False),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_the_grammars_tokenizer_keeps_every_byte_and_the_usual_merges(kind):
    tokenizer = TOKENIZERS[kind]()
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.add_tokens([AddedToken("word", lstrip=True, rstrip=True)])
    vocabulary, rng = Vocabulary(tokenizer, [0], tokenizer.get_vocab_size()), random.Random(0)

    def pieces(text):
        return [vocabulary.token_bytes[i] for i in vocabulary.grammar_tokenizer.tokenize_bytes(text.encode())]

    assert pieces("b ab") == [b"b", b" ab"]
    for _ in range(200):
        text = "".join(rng.choices(["a", "b", " ", "\n", "e\u0301", "ﬁ", "\u212b", "▁", "word", "<eos>"], k=6))
        assert b"".join(pieces(text)) == text.encode()
    assert vocabulary.encode("e\u0301 ab") == tokenizer.encode("e\u0301 ab").ids  # prompts are still normalized
    (word_id,) = vocabulary.grammar_tokenizer.tokenize_bytes(b" ab")
    assert tokenizer.decode([word_id]) == ("ab" if vocabulary.drops_leading_space else " ab")


def test_forced_text_is_not_normalized():
    tokenizer = byte_level(normalizers.NFC(), False)
    vocabulary, text = Vocabulary(tokenizer, [0], tokenizer.get_vocab_size()), "cafe\u0301!"
    matcher = Matcher.compile(f"start: {json.dumps(text)}", vocabulary)
    assert b"".join(vocabulary.token_bytes[i] for i in matcher.jump_forward()) == text.encode()
