"""What the command line tells the HTTP layer."""

import ipaddress
from dataclasses import dataclass, field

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
        """The name to answer under."""
        if name in self.model_names:
            return name
        if self.accepts_any_model or name is None:
            return self.model_names[0]
        served = ", ".join(self.model_names)
        raise UnknownModelError(f"The model '{name}' does not exist. Served here: {served}.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
