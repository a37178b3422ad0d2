"""A model's tokens, arranged so that no text can spell a control token."""

import json
import re
import secrets
from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from llguidance import LLTokenizer
from tokenizers import Tokenizer

# Added tokens of this shape steer the model even where they are not flagged special, like <tool_call>.
_CONTROL_SHAPE = re.compile(r"<.+>|\[.+\]")
# But Gemma adds tags of HTML, which are text.
_HTML_TAG = re.compile(
    r"</?(?:table|caption|t(?:head|body|foot|[rhd])|h[1-6]|blockquote|strong|em|[bius]|su[bp]|code|a|html|body|img|span"
    r"|bbox|ul|li|div|iframe|footer)>"
)
# llguidance precomputes a mask for each of these regexes: its own for JSON strings, and ours for text without markers.
_SLICES = [*LLTokenizer.general_slices(), r'[^"\\\x00-\x1F\x7F<\[{]+']
_SPACE_MARK = "▁"  # SentencePiece writes a space as this
_NONCHARACTER = "\U0010fffe"  # Unicode reserves it for use inside programs


class Vocabulary:
    """Converts between text and token ids.

    Control tokens are renamed to random aliases inside the tokenizer. The same letters in a message, or
    in a string that a schema forces, then encode as ordinary text. Only `alias` reaches the token.
    """

    def __init__(self, tokenizer: Tokenizer, end_ids: Iterable[int], num_logits: int) -> None:
        spec = json.loads(tokenizer.to_str()) | {"padding": None, "truncation": None}
        tags = [t for t in spec["added_tokens"] if _is_html_tag(t, tokenizer)]
        shaped = [t for t in spec["added_tokens"] if t["special"] or _CONTROL_SHAPE.fullmatch(t["content"])]
        controls = [t for t in shaped if t not in tags]
        self.end_ids = frozenset(end_ids)
        # Ids from here on are padding in the model, or tokens that it has no logits for.
        self.num_tokens: int = min(tokenizer.get_vocab_size(), num_logits)
        self.control_ids: dict[str, int] = {t["content"]: t["id"] for t in controls}
        self._control_names: dict[int, bytes] = {t["id"]: t["content"].encode() for t in controls}
        self._secret = secrets.token_hex(12)
        _rename(spec, {name: self.alias(name) for name in self.control_ids})
        self._tokenizer = Tokenizer.from_str(json.dumps(spec))
        # llguidance takes any added token in angle brackets for a special one.
        exact = _exact_tokenizer(spec | {"added_tokens": [t for t in spec["added_tokens"] if t not in tags]})
        # A client's grammar can probe the names that llguidance knows, so those must be of no use in a prompt.
        exact = exact.replace(self._secret, secrets.token_hex(12))
        # Unlike `encode`, it tokenizes text byte for byte, as the middle of a reply needs.
        self.grammar_tokenizer = LLTokenizer(
            exact, n_vocab=max(num_logits, tokenizer.get_vocab_size()), eos_token=sorted(self.end_ids), slices=_SLICES
        )
        # What each token adds to a reply: maybe part of a character, and nothing for a special token.
        self.token_bytes = [self.grammar_tokenizer.decode_bytes([i]) for i in range(tokenizer.get_vocab_size())]
        for control in controls:  # their "content" is the alias by now
            self.token_bytes[control["id"]] = b"" if control["special"] else self._control_names[control["id"]]
        self.max_token_bytes = max(map(len, self.token_bytes))
        # SentencePiece puts a space before a text's first word, and decoding drops it. `token_bytes` has that space.
        self.drops_leading_space: bool = tokenizer.decoder.decode([_SPACE_MARK + "a"]) == "a"

    def alias(self, control_name: str) -> str:
        """The text that `encode` turns into this control token. It must never reach a client."""
        return f"<{self._secret}:{self.control_ids[control_name]}>"

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Releases the GIL, so a long prompt does not stall other threads."""
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def overlapping(self, text: bytes) -> list[int]:
        """The tokens that the text begins with, and those that begin with the text."""
        sorted_tokens = self._sorted_tokens
        bounds = [
            (text[:length], text[:length] + b"\0") for length in range(1, min(len(text), self.max_token_bytes + 1))
        ]
        return [
            token_id
            for low, high in [*bounds, (text, text + b"\xff")]
            for _, token_id in sorted_tokens[bisect_left(sorted_tokens, (low,)) : bisect_left(sorted_tokens, (high,))]
        ]

    @cached_property
    def _sorted_tokens(self) -> list[tuple[bytes, int]]:
        return sorted((text, token_id) for token_id, text in enumerate(self.token_bytes) if text)

    def spell(self, token_id: int) -> bytes:
        """Like `token_bytes`, but a special token gives its name instead of nothing."""
        return self._control_names.get(token_id) or self.token_bytes[token_id]


def _is_html_tag(added: dict[str, Any], tokenizer: Tokenizer) -> bool:
    """Only one that the model's own table has too, so that it keeps its id when it is no longer listed as added."""
    name = added["content"]
    return not added["special"] and bool(_HTML_TAG.fullmatch(name)) and tokenizer.model.token_to_id(name) == added["id"]


def _exact_tokenizer(spec: dict[str, Any]) -> str:
    """The tokenizer's JSON, without the steps that change a text: forced text must come out as the grammar has it."""
    marks_spaces = [
        step
        for step in _steps(spec["normalizer"], "normalizers")
        if (step.get("pattern"), step.get("content")) == ({"String": " "}, _SPACE_MARK)
    ]
    # llguidance itself keeps SentencePiece's pre-tokenizer from adding a space, but not the byte-level one.
    splits = [
        step | {"add_prefix_space": False} if step["type"] == "ByteLevel" else step
        for step in _steps(spec["pre_tokenizer"], "pretokenizers")
    ]
    changes = {
        "normalizer": marks_spaces[0] if marks_spaces else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits} if splits else None,
        "added_tokens": [token | {"lstrip": False, "rstrip": False} for token in spec["added_tokens"]],
    }
    # With another mark for spaces, a real "▁" in a text is spelled in bytes instead of becoming a space.
    return json.dumps(spec | changes, ensure_ascii=False).replace(_SPACE_MARK, _NONCHARACTER)


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """A normalizer or pre-tokenizer as a flat list. A sequence lists its steps under `key`."""
    if stage is None:
        return []
    return [step for inner in stage[key] for step in _steps(inner, key)] if key in stage else [stage]


def _rename(spec: dict[str, Any], aliases: dict[str, str]) -> None:
    for token in spec["added_tokens"]:
        if token["content"] in aliases:
            token.update(content=aliases[token["content"]], normalized=False)
    # An added token keeps its id only if the model's own table, where it is listed, agrees on the name.
    model = spec["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {aliases.get(name, name): token_id for name, token_id in model["vocab"].items()}
    else:
        model["vocab"] = [[aliases.get(name, name), score] for name, score in model["vocab"]]
    if model.get("unk_token") in aliases:
        model["unk_token"] = aliases[model["unk_token"]]
    if "merges" in model:
        model["merges"] = [m for m in model["merges"] if aliases.keys().isdisjoint((*m, "".join(m)))]
    spec["post_processor"] = None
