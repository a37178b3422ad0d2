"""Constraints that could harm the server, through the real one."""

import pytest

from tests.servers import user

pytestmark = pytest.mark.slow

BASE = {"messages": user("Go."), "max_tokens": 40}


def test_a_grammar_that_crashes_its_engine_is_refused_and_the_server_goes_on(babbler):
    chain = "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(3_000)) + 'r3000: "b"'
    reply = babbler.post(BASE | {"guided_grammar": chain})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "guided_grammar")
    assert "nest too deeply" in reply.json()["error"]["message"]
    assert babbler.post(BASE | {"guided_regex": "ok"}).json()["choices"][0]["message"]["content"] == "ok"


def test_a_long_forced_run_keeps_its_tokens_across_its_pieces(babbler, vocabulary):
    (token_id,) = set(vocabulary.encode("a" * 800))
    for choice in babbler.post(BASE | {"guided_regex": "a{200000}", "n": 16}).json()["choices"]:
        assert choice["message"]["content"].encode() == vocabulary.token_bytes[token_id] * BASE["max_tokens"]


def test_a_reply_that_breaks_a_shared_lexer_fails_no_later_one(babbler, vocabulary):
    def ask(letter):
        fields = {"guided_regex": "x[0-9]{3}|y(.{0,30}){0,30}", "logit_bias": {vocabulary.encode(letter)[0]: 100}}
        return babbler.post(BASE | fields | {"seed": 0})

    assert ask("y").status_code == 400
    assert ask("x").json()["choices"][0]["message"]["content"][1:].isdigit()
