"""Stored Responses: the store alone, and through OpenAI's client."""

import json
import random

import httpx
import openai
import pytest
from openai.types.responses import ResponseItem
from pydantic import TypeAdapter

from server.protocols.openai.responses_store import Item, ResponseStore
from server.ray.affinity import affinity, ranked
from tests.servers import serving, user

SHORT = {"model": "x", "max_output_tokens": 4, "temperature": 0}


def items(*texts):
    return [Item(text, text.encode() * 100) for text in texts]


def test_a_conversation_takes_memory_in_proportion_to_its_length():
    store, history, sizes = ResponseStore(2**30), [], []
    for turn in range(100, 300):
        history += items(f"q{turn}")
        store.put("", f"r{turn}", b"{}", history, items(f"a{turn}"))
        history += items(f"a{turn}")
        sizes.append(store.num_bytes)
    assert sizes[-1] == 200 * sizes[0]


def test_random_use_keeps_histories_whole_and_frees_every_byte():
    rng, store, histories = random.Random(0), ResponseStore(30_000), {}
    for number in range(2000):
        scope = rng.choice("ab")
        own = store.of(scope)
        alive = [name for name in list(histories)[-40:] if own.get(name)]
        assert all(own.get(name).items() == histories[name] for name in alive)
        assert all(own.get_item(item.id) == item.json for name in alive for item in histories[name])
        if alive and rng.random() < 0.2:
            own.delete(rng.choice(alive))
        inputs = (histories[rng.choice(alive)] if alive and rng.random() < 0.8 else []) + items(rng.choice("xyz"))
        if store.put(scope, f"r{number}", b"{}", inputs, outputs := items(str(number))):
            histories[f"r{number}"] = inputs + outputs
        assert store.num_bytes <= 30_000
    for own in map(store.of, "ab"):
        for name in [name for name in histories if own.get(name)]:
            own.delete(name)
        assert own.get_item("x") is None
    assert store.num_bytes == 0 and len(histories) > 1000


def test_a_deleted_item_is_gone_though_another_has_its_id():
    store = ResponseStore(20_000)
    for name in ("kept", "deleted"):
        store.put("", name, b"{}", [Item("same", name.encode())], [])
    store.of("").delete("deleted")
    assert store.of("").get_item("same") == b"kept"


def test_a_key_that_fills_the_store_loses_only_its_own():
    store = ResponseStore(20_000)
    store.put("a", "first", b"{}", items("q"), [])
    assert not store.put("a", "huge", b" " * 20_000, [], [])
    for number in range(100):
        store.put("b", str(number), b"{}", items(str(number)), [])
    assert store.of("a").get("first") and store.of("b").get("99") and not store.of("b").get("0")


def test_a_reference_goes_to_its_replica_however_busy():
    stored_id = f"resp_{'0' * 24}b2"
    bodies = [{"previous_response_id": stored_id}, {"input": [*user("\ud83c"), {"id": stored_id}]}]
    keys = [affinity(json.dumps(body).encode()) for body in bodies]
    for key in (*keys, affinity(b"", f"/v1/responses/{stored_id}/input_items")):
        assert ranked(key, {"a1": 0, "b2": 900}) == ["b2"]
        assert ranked(key, {"a1": 0}) == ["a1"]


@pytest.mark.parametrize("stream", [False, True])
def test_each_way_to_continue_gives_the_same_turn(babbler, stream):
    def turn(**request):
        if not stream:
            return babbler.client.responses.create(**SHORT, **request)
        return list(babbler.client.responses.create(**SHORT, **request, stream=True))[-1].response

    first = turn(input="One.", instructions="Only for this turn.")
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    seconds = [
        turn(input=[*user("One."), *first.output, *user("Two.")]),
        turn(input=[*user("One."), *references, *user("Two.")]),
        turn(input="Two.", previous_response_id=first.id),
    ]
    assert len({(second.output_text, second.usage.input_tokens) for second in seconds}) == 1
    assert seconds[-1].previous_response_id == first.id
    assert babbler.client.responses.retrieve(first.id) == first


def test_listing_and_deleting(babbler):
    responses = babbler.client.responses
    first = responses.create(**SHORT, input="One.")
    second = responses.create(**SHORT, input="Two.", previous_response_id=first.id)
    responses.delete(first.id)
    listed = list(responses.input_items.list(second.id, limit=2))
    assert [item.content[0].text for item in listed] == ["Two.", first.output_text, "One."]
    assert list(responses.input_items.list(second.id, order="asc")) == listed[::-1]
    TypeAdapter(list[ResponseItem]).validate_python([item.to_dict() for item in listed])
    for gone in (first.id, responses.create(**SHORT, input="One.", store=False).id):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone)
        with pytest.raises(openai.BadRequestError) as raised:
            responses.create(**SHORT, input="Two.", previous_response_id=gone)
        assert raised.value.code == "previous_response_not_found"


def test_references_cannot_add_up_to_more_than_a_body(babbler):
    large = {"type": "web_search_call", "id": "ws_1", "action": {"query": "x" * 10**6}}
    babbler.client.responses.create(**SHORT, input=[large, *user("Go.")])
    reply = httpx.post(f"{babbler.url}/responses", json={"input": [{"id": "ws_1"}] * 9000})
    assert (reply.status_code, reply.json()["error"]["param"]) == (413, "input")


@pytest.mark.slow
def test_keys_are_apart_and_replicas_find_their_own(random_model_folder):
    flags = ["--replicas", 2, "--kv-cache-memory-bytes", 2**24, "--max-stored-bytes", 10**6]
    with serving(random_model_folder, *flags, "--api-key", "one", "--api-key", "two") as server:
        own, other = (server.client.with_options(api_key=key).responses for key in ("one", "two"))
        firsts = [own.create(**SHORT, input=f"Question {number}") for number in range(24)]
        assert len({first.id[len("resp_") + 24 :] for first in firsts}) == 2
        for first in firsts:
            assert own.retrieve(first.id) == first
            assert own.create(**SHORT, input="And?", previous_response_id=first.id).store
            assert own.create(**SHORT, input=[{"id": first.output[0].id}, *user("And?")]).store
        for attempt in (
            other.retrieve,
            other.delete,
            lambda _: other.create(**SHORT, input=[{"id": first.output[0].id}]),
        ):
            with pytest.raises(openai.NotFoundError):
                attempt(first.id)
        own.delete(first.id)
        assert own.create(**SHORT, input="Go.", metadata={"a": "x" * 10**6}).store is False
