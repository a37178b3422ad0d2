from tokenizers import AddedToken, Tokenizer, decoders, models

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
