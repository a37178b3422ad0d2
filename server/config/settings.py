"""The typed settings that the flags become."""

import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass, field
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
    allowed_origins: tuple[str, ...] = ()  # web pages that may call the API
    is_local_only: bool = True  # refuse foreign Host and Origin headers
    eager_tool_arguments: bool = False
    limits: Limits = field(default_factory=Limits)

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
    defaults: RequestDefaults = field(default_factory=RequestDefaults)
    limits: Limits = field(default_factory=Limits)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
