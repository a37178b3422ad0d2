"""The options of `tooljig serve`. Each flag also has an environment variable: TOOLJIG_MAX_N for --max-n."""

import argparse
import logging
import os
import secrets
from dataclasses import fields
from typing import Any, get_args

from chat_templates.formats import FORMATS
from chat_templates.request import OnConflict
from decoding.model.settings import ModelSettings
from server.config.limits import Limits
from server.config.settings import ApiSettings, RequestDefaults, ServiceSettings, is_loopback
from server.errors import StartError

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"

_SWITCHES = dict.fromkeys(["1", "true", "yes", "on"], True) | dict.fromkeys(["0", "false", "no", "off"], False)


def parse_options(arguments: list[str]) -> argparse.Namespace:
    """A flag wins over its variable."""
    parser = argparse.ArgumentParser("tooljig serve", description=__doc__, allow_abbrev=False)
    model = os.environ.get("TOOLJIG_MODEL") or DEFAULT_MODEL
    parser.add_argument("model", nargs="?", default=model, help="a hub name or a folder (default: %(default)s)")
    given = {argument.partition("=")[0] for argument in arguments}
    from_environment: list[str] = []
    for title, flags in _flags().items():
        group = parser.add_argument_group(title)
        for flag, settings in flags.items():
            group.add_argument(flag, **settings)
            if flag not in given:
                from_environment += _from_environment(flag, settings)
    options = parser.parse_args([*arguments, *from_environment])
    # vLLM takes `--api-key A B`. Here B would be logged, and sent to the hub, as the model's name.
    follows_key = ("--api-key", options.model) in zip(arguments, arguments[2:], strict=False)
    if follows_key and "/" not in options.model and not os.path.exists(options.model):
        raise StartError("repeat --api-key for each key, and give the model before it")
    return options


def api_settings(options: argparse.Namespace, address: str) -> ApiSettings:
    keys = tuple(key.strip() for key in options.api_key or () if key.strip())
    if keys and options.no_auth:
        raise StartError("--no-auth contradicts the key in --api-key or TOOLJIG_API_KEY; give only one of them")
    if options.api_key and not keys:
        raise StartError("the key in --api-key or TOOLJIG_API_KEY is blank; give one, or use --no-auth")
    if not keys and not options.no_auth and not is_loopback(address):
        keys = (f"tj-{secrets.token_urlsafe(24)}",)
    return ApiSettings(
        model_names=tuple(options.served_model_name or [options.model]),
        accepts_any_model=not options.served_model_name,
        api_keys=keys,
        allowed_origins=tuple(origin.rstrip("/") for origin in options.allowed_origins or ()),
        is_local_only=not options.no_auth,
        eager_tool_arguments=options.eager_tool_arguments,
        limits=Limits(**{field.name: getattr(options, field.name) for field in fields(Limits)}),
    )


def service_settings(options: argparse.Namespace, limits: Limits) -> ServiceSettings:
    model = ModelSettings(
        options.model,
        options.device,
        options.dtype,
        cpu_mode=options.quantize or ("plain" if options.no_cpu_kernels else "kernels"),
        trusts_remote_code=options.trust_remote_code,
        max_length=options.max_model_len,
        max_num_seqs=options.max_num_seqs,
        max_step_tokens=options.max_num_batched_tokens,
        kv_cache_bytes=options.kv_cache_memory_bytes,
        gpu_memory_utilization=options.gpu_memory_utilization,
    )
    return ServiceSettings(
        model,
        options.call_format,
        options.chat_template,
        options.grammar_engine,
        uses_drafts=not options.no_drafts,
        caches_prefixes=not options.no_prefix_cache,
        defaults=RequestDefaults(on_conflict=options.on_conflict),
        limits=limits,
    )


def set_up_logging(level: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for name in ("server", "chat_templates", "decoding"):
        logging.getLogger(name).setLevel(level.upper())


def _from_environment(flag: str, settings: dict[str, Any]) -> list[str]:
    name = "TOOLJIG_" + flag.removeprefix("--").replace("-", "_").upper()
    value = os.environ.get(name, "").strip()
    # Kubernetes sets TOOLJIG_PORT to such an address wherever there is a service named tooljig.
    if not value or value.startswith("tcp://"):
        return []
    if settings.get("action") == "store_true":
        if value.lower() not in _SWITCHES:
            raise StartError(f"{name} is {value!r}; set it to 1 or 0")
        return [flag] * _SWITCHES[value.lower()]
    is_list = settings.get("action") in ("append", "extend")
    return [f"{flag}={item.strip()}" for item in (value.split(",") if is_list else [value])]


def _flags() -> dict[str, dict[str, dict[str, Any]]]:
    def switch(meaning: str) -> dict[str, Any]:
        return {"action": "store_true", "help": meaning}

    def value(meaning: str, default: object = None, **settings: Any) -> dict[str, Any]:
        return {"default": default, "help": meaning + " (default: %(default)s)" * (default is not None), **settings}

    def count(meaning: str, default: object = None) -> dict[str, Any]:
        return value(meaning, default, type=_count, metavar="N")

    def several(meaning: str, metavar: str) -> dict[str, Any]:
        return value(meaning, action="extend", nargs="+", metavar=metavar)

    api = {
        "--host": value("address to listen on", "127.0.0.1"),
        "--port": value("0 takes a free one", 8000, type=_port),
        "--api-key": value(
            "may be repeated; without it, on an address other than loopback, one is made and printed",
            action="append",
            metavar="KEY",
        ),
        "--no-auth": switch("serve anyone who can reach the address, without a key"),
        "--allowed-origins": several("web pages that may call the API (CORS)", "ORIGIN"),
        "--served-model-name": several("answer to these names only (default: to any name)", "NAME"),
        "--eager-tool-arguments": switch("stream arguments before the call is checked"),
        "--on-conflict": value(
            "when the model wants a value that its schema forbids", "retry", choices=get_args(OnConflict)
        ),
        "--shutdown-timeout": count("seconds that open requests get after SIGTERM", 30),
        "--log-level": value("least level to log", "info", choices=["debug", "info", "warning", "error"]),
    }
    model = {
        "--call-format": value("default: detected from the chat template", choices=list(FORMATS)),
        "--chat-template": value("a Jinja template to use instead of the model's", metavar="FILE"),
        "--trust-remote-code": switch("run Python code that comes with the checkpoint"),
        "--device": value("auto takes CUDA if there is one", "auto", choices=["auto", "cpu", "cuda"]),
        "--dtype": value("auto takes the model's", "auto", choices=["auto", "bfloat16", "float16", "float32"]),
        "--quantize": value("round weights and activations to 8 bits, on the CPU", choices=["int8"]),
    }
    engine = {
        "--max-model-len": count("tokens of prompt and reply (default: the model's limit)"),
        "--max-num-seqs": count("replies in progress", 64),
        "--max-num-batched-tokens": count("tokens in one step of chunked prefill (default: by device)"),
        "--kv-cache-memory-bytes": count("size of the KV cache (default: from free memory)"),
        "--gpu-memory-utilization": value("share of the GPU's memory to use", 0.9, type=_share, metavar="F"),
        "--no-drafts": switch("turn off speculative decoding"),
        "--no-prefix-cache": switch("turn off the prefix cache"),
        "--no-cpu-kernels": switch("use only PyTorch's own operations on the CPU"),
        "--grammar-engine": value("builds the masks", "llguidance", choices=["llguidance", "outlines"]),
    }
    ray = {
        "--replicas": count("run this many replicas on Ray Serve, one for each GPU"),
        "--ray-address": value("a Ray cluster to join (default: start one on this machine)", metavar="ADDRESS"),
    }
    limits = {"--" + f.name.replace("_", "-"): count(f.metadata["help"], f.default) for f in fields(Limits)}
    return {"API": api, "model": model, "engine": engine, "limits": limits, "many machines": ray}


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _share(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and up to 1")
    return float(text)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)
