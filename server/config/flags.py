"""The options of `tooljig serve`. Each flag also has an environment variable: TOOLJIG_MAX_N for --max-n."""

import argparse
import os
import re
from dataclasses import fields
from typing import Any, get_args

from chat_templates.formats import FORMATS
from chat_templates.request import OnConflict
from decoding.model.settings import ModelSettings
from server.config.flag_values import GENERATION_FIELDS, generation_config, json_object, real, seconds, size, whole
from server.config.limits import Limits
from server.config.settings import ApiSettings, RequestDefaults, ServeSettings, ServiceSettings
from server.errors import StartError

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"

_SWITCHES = dict.fromkeys(["1", "true", "yes", "on"], True) | dict.fromkeys(["0", "false", "no", "off"], False)
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s]+/*")
_LLAMA_CPP_NAMES = {
    "--temperature": "--temp",
    "--repetition-penalty": "--repeat-penalty",
    "--max-tokens": "--n-predict",
    "--default-chat-template-kwargs": "--chat-template-kwargs",
}


def parse_options(arguments: list[str]) -> ServeSettings:
    options = _parse(arguments)
    model = options.model or _take_model_from_lists(options) or os.environ.get("TOOLJIG_MODEL", "")
    # vLLM takes `--api-key A B`. Here B would be logged, and sent to the hub, as the model's name.
    if ("--api-key", model) in zip(arguments, arguments[2:], strict=False) and not _is_model(model):
        raise StartError("repeat --api-key for each key, and give the model before it")
    if options.ray_address and not options.replicas:
        raise StartError("--ray-address needs --replicas")
    if options.api_server_count > 1 and options.replicas:
        raise StartError("--api-server-count cannot be combined with --replicas; give only one of them")
    options.model = model or DEFAULT_MODEL
    limits = Limits(**{field.name: getattr(options, field.name) for field in fields(Limits)})
    return ServeSettings(
        _api_settings(options, limits),
        _service_settings(options, limits),
        host=options.host,
        port=options.port,
        shutdown_timeout_s=options.shutdown_timeout,
        log_level=options.log_level,
        is_default_model=not model,
        replicas=options.replicas,
        ray_address=options.ray_address or None,
    )


def _parse(arguments: list[str]) -> argparse.Namespace:
    """A flag wins over its variable."""
    parser = argparse.ArgumentParser("tooljig serve", description=__doc__, allow_abbrev=False)
    parser.add_argument("model", nargs="?", help=f"a hub name or a folder (default: {DEFAULT_MODEL})")
    given = {argument.partition("=")[0] for argument in arguments}
    from_environment: list[str] = []
    for title, flags in _flags().items():
        group = parser.add_argument_group(title)
        for flag, settings in flags.items():
            names = [flag, _LLAMA_CPP_NAMES[flag]] if flag in _LLAMA_CPP_NAMES else [flag]
            group.add_argument(*names, **settings)
            if given.isdisjoint(names):
                from_environment += _from_environment(flag, settings)
    return parser.parse_args([*from_environment, *arguments])


def _take_model_from_lists(options: argparse.Namespace) -> str | None:
    """A flag that takes several values also swallows a model that follows them."""
    names, origins = options.served_model_name or [], options.allowed_origins or []
    candidates = [values for values in names + origins if len(values) > 1 and not _ORIGIN.fullmatch(values[-1])]
    models = [values for values in candidates if _is_model(values[-1])]
    if len(models) == 1:
        return models[0].pop()
    if models or (candidates and not os.environ.get("TOOLJIG_MODEL")):
        raise StartError(f"cannot tell whether {candidates[0][-1]!r} is the model; give the model before the flags")
    return None


def _is_model(text: str) -> bool:
    return "/" in text or os.path.exists(text)


def _api_settings(options: argparse.Namespace, limits: Limits) -> ApiSettings:
    keys = tuple(key.strip() for key in options.api_key or () if key.strip())
    if keys and options.no_auth:
        raise StartError("--no-auth contradicts the key in --api-key or TOOLJIG_API_KEY; give only one of them")
    if options.api_key and not keys:
        raise StartError("the key in --api-key or TOOLJIG_API_KEY is blank; give one, or use --no-auth")
    names = tuple(name for values in options.served_model_name or () for name in values)
    origins = [origin for values in options.allowed_origins or () for origin in values if origin]
    if wrong := [origin for origin in origins if not _ORIGIN.fullmatch(origin)]:
        raise StartError(f"--allowed-origins takes origins like https://app.example, or *; {wrong[0]!r} is not one")
    return ApiSettings(
        model_names=names or (options.model,),
        accepts_any_model=not names,
        api_keys=keys,
        allowed_origins=tuple(origin.rstrip("/") for origin in origins),
        is_local_only=not options.no_auth,
        eager_tool_arguments=options.eager_tool_arguments,
        limits=limits,
    )


def _service_settings(options: argparse.Namespace, limits: Limits) -> ServiceSettings:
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
        num_fronts=options.api_server_count,
        defaults=_request_defaults(options),
        limits=limits,
    )


def _request_defaults(options: argparse.Namespace) -> RequestDefaults:
    given = {name: value for name in GENERATION_FIELDS if (value := getattr(options, name)) is not None}
    sampling = (options.override_generation_config or {}) | given
    max_tokens = sampling.pop("max_tokens", None)
    return RequestDefaults(sampling, options.default_chat_template_kwargs or {}, max_tokens, options.on_conflict)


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
    is_list = settings.get("action") == "append"
    return [f"{flag}={item.strip()}" for item in (value.split(",") if is_list else [value])]


def _flags() -> dict[str, dict[str, dict[str, Any]]]:
    def switch(meaning: str) -> dict[str, Any]:
        return {"action": "store_true", "help": meaning}

    def value(meaning: str, default: object = None, **settings: Any) -> dict[str, Any]:
        return {"default": default, "help": meaning + " (default: %(default)s)" * (default is not None), **settings}

    def count(meaning: str, default: object = None) -> dict[str, Any]:
        return value(meaning, default, type=size(), metavar="N")

    def several(meaning: str, metavar: str) -> dict[str, Any]:
        return value(meaning, action="append", nargs="+", metavar=metavar)

    api = {
        "--host": value("address to listen on", "127.0.0.1"),
        "--port": value("0 takes a free one", 8000, type=whole(0, 65535)),
        "--api-key": value(
            "may be repeated; without it, on an address other than loopback, one is made and printed",
            action="append",
            metavar="KEY",
        ),
        "--no-auth": switch("serve anyone who can reach the address, without a key"),
        "--allowed-origins": several("web pages that may call the API (CORS)", "ORIGIN"),
        "--served-model-name": several("answer to these names only (default: to any name)", "NAME"),
        "--eager-tool-arguments": switch("stream arguments before the call is checked"),
        "--api-server-count": count("front processes that serve HTTP and feed the one engine", 1),
        "--shutdown-timeout": value("seconds that open requests get after SIGTERM", 30, type=seconds, metavar="N"),
        "--log-level": value("least level to log", "info", choices=["debug", "info", "warning", "error"]),
    }
    defaults = {
        **{
            _flag(name): value(f"for requests without `{name}`", type=read, metavar="N")
            for name, read in GENERATION_FIELDS.items()
        },
        "--override-generation-config": value("the same, as one object", type=generation_config, metavar="JSON"),
        "--default-chat-template-kwargs": value("options for the chat template", type=json_object, metavar="JSON"),
        "--on-conflict": value(
            "when the model wants a value that its schema forbids", "retry", choices=get_args(OnConflict)
        ),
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
        "--max-num-seqs": count("replies in progress (default: by device)"),
        "--max-num-batched-tokens": count("tokens in one step of chunked prefill (default: by device)"),
        "--kv-cache-memory-bytes": count("size of the KV cache (default: from free memory)"),
        "--gpu-memory-utilization": value("share of the GPU's memory to use", 0.9, type=real(0.01, 1), metavar="F"),
        "--no-drafts": switch("turn off speculative decoding"),
        "--no-prefix-cache": switch("turn off the prefix cache"),
        "--no-cpu-kernels": switch("use only PyTorch's own operations on the CPU"),
        "--grammar-engine": value("builds the masks", "llguidance", choices=["llguidance", "outlines"]),
    }
    ray = {
        "--replicas": count("run this many replicas on Ray Serve, one for each GPU"),
        "--ray-address": value("a Ray cluster to join (default: start one on this machine)", metavar="ADDRESS"),
    }
    limits = {_flag(f.name): value(default=f.default, metavar="N", **f.metadata) for f in fields(Limits)}
    return {"API": api, "defaults": defaults, "model": model, "engine": engine, "limits": limits, "many machines": ray}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
