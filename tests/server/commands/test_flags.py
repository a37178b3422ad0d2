"""From the command line and the environment to typed settings."""

import os

import pytest

from server.config.flags import DEFAULT_MODEL, parse_options
from server.errors import StartError


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TOOLJIG_")]:
        monkeypatch.delenv(name)


def parse(line):
    return parse_options(line.split())


@pytest.mark.parametrize(
    ("line", "model", "names"),
    [
        ("--served-model-name local a/b", "a/b", ("local",)),
        ("--served-model-name x y a/b --port 0", "a/b", ("x", "y")),
        ("--served-model-name x y --allowed-origins https://a.example a/b", "a/b", ("x", "y")),
        ("--allowed-origins * a/b", "a/b", ("a/b",)),
        ("a/b --served-model-name x c/d", "a/b", ("x", "c/d")),
        ("--served-model-name x --served-model-name c/d", DEFAULT_MODEL, ("x", "c/d")),
        ("--allowed-origins https://a.example http://b.example:3000/", DEFAULT_MODEL, (DEFAULT_MODEL,)),
        ("--api-key one a/b", "a/b", ("a/b",)),
    ],
)
def test_the_model_may_follow_any_flag(line, model, names):
    settings = parse(line)
    assert (settings.service.model.name, settings.api.model_names) == (model, names)
    assert settings.is_default_model == (model == DEFAULT_MODEL)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--served-model-name local gpt2", "give the model before"),
        ("--allowed-origins * gpt2", "give the model before"),
        ("--served-model-name x a/b --allowed-origins * c/d", "give the model before"),
        ("--allowed-origins a/b", "is not one"),
        ("--api-key one two", "repeat --api-key"),
        ("--ray-address auto", "needs --replicas"),
    ],
)
def test_an_unclear_command_is_refused(line, cause):
    with pytest.raises(StartError, match=cause):
        parse(line)


def test_the_command_wins_over_the_environment(monkeypatch):
    for name, value in {"MODEL": "e/f", "TEMPERATURE": "1", "TOP_K": "-1", "ALLOWED_ORIGINS": "*,null"}.items():
        monkeypatch.setenv(f"TOOLJIG_{name}", value)
    settings = parse("--temp 0.5 --served-model-name x y")
    assert (settings.service.model.name, settings.api.allowed_origins) == ("e/f", ("*", "null"))
    assert settings.service.defaults.sampling == {"temperature": 0.5, "top_k": -1}
    assert parse("--served-model-name x a/b").service.model.name == parse("a/b").service.model.name == "a/b"


@pytest.mark.parametrize(
    ("text", "number"), [("7", 7), ("32k", 32_000), ("32K", 32_768), ("2G", 2**31), ("4.1m", 41e5)]
)
def test_sizes_take_units(text, number):
    service = parse(f"--max-model-len {text} --kv-cache-memory-bytes {text} --max-body-bytes {text}").service
    assert service.model.max_length == service.model.kv_cache_bytes == service.limits.max_body_bytes == number


def test_a_flag_wins_over_the_generation_config():
    config = '{"temperature":0.2,"min_p":1e-5,"max_new_tokens":9}'
    defaults = parse(f"--override-generation-config {config} --temperature 0").service.defaults
    assert (defaults.sampling, defaults.max_tokens) == ({"temperature": 0, "min_p": 1e-5}, 9)


@pytest.mark.parametrize(
    "line",
    [
        "--max-model-len 1.5",
        "--max-model-len 0k",
        "--max-model-len 2x",
        "--request-timeout 5m",
        "--temperature nan",
        "--top-p 1.1",
        "--top-k 0.5",
        "--max-tokens 0",
        "--default-chat-template-kwargs []",
        "--default-chat-template-kwargs {a}",
        '--override-generation-config {"temprature":1}',
        '--override-generation-config {"top_p":true}',
    ],
)
def test_a_bad_value_names_its_flag(line, capsys):
    with pytest.raises(SystemExit):
        parse(line)
    assert f"error: argument {line.split()[0]}" in capsys.readouterr().err
