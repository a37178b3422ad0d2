"""The typed settings that the flags become."""

import ipaddress
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from chat_templates.request import OnConflict
from decoding.model.settings import ModelSettings
from server.config.limits import Limits
from server.errors import UnknownModelError


@dataclass(frozen=True)
class ApiSettings:
    model_names: tuple[str, ...]
    accepts_any_model: bool = True  # so that code written for another server runs unchanged
    api_keys: tuple[str, ...] = ()
    is_key_generated: bool = False
    allowed_origins: tuple[str, ...] = ()  # web pages that may call the API
    is_local_only: bool = True  # without a key, refuse foreign Host and Origin headers; --no-auth turns it off
    eager_tool_arguments: bool = False
    replica_id: str = ""  # under Ray
    limits: Limits = field(default_factory=Limits)

    def made_public(self) -> "ApiSettings":
        """For an address that others may reach, which needs a key unless --no-auth was given."""
        if self.api_keys or not self.is_local_only:
            return self
        return replace(self, api_keys=(f"tj-{secrets.token_urlsafe(24)}",), is_key_generated=True)

    def resolve_model(self, name: str | None) -> str:
        """The name for the reply's `model` field."""
        if name in self.model_names:
            return name
        if self.accepts_any_model or name is None:
            return self.model_names[0]
        served = ", ".join(self.model_names)
        raise UnknownModelError(f"The model '{name}' does not exist. Served here: {served}.")


@dataclass(frozen=True)
class RequestDefaults:
    """For what a request leaves out."""

    sampling: Mapping[str, Any] = field(default_factory=dict)  # fields of `Sampling`; the rest are the model's
    template_options: Mapping[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    on_conflict: OnConflict = "retry"


@dataclass(frozen=True)
class ServiceSettings:
    model: ModelSettings
    call_format: str | None = None  # None detects it
    chat_template_file: str | None = None
    grammar_engine: str = "llguidance"
    uses_drafts: bool = True
    caches_prefixes: bool = True
    num_fronts: int = 1  # processes that serve HTTP and feed the engine
    defaults: RequestDefaults = field(default_factory=RequestDefaults)
    limits: Limits = field(default_factory=Limits)


@dataclass(frozen=True)
class ServeSettings:
    """All that `tooljig serve` takes."""

    api: ApiSettings
    service: ServiceSettings
    host: str
    port: int
    shutdown_timeout_s: int
    log_level: str
    is_default_model: bool  # neither the command nor the environment names one
    replicas: int | None  # None serves without Ray
    ray_address: str | None  # None starts a cluster on this machine


@lru_cache(maxsize=64)  # called for each request to a server without a key
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
