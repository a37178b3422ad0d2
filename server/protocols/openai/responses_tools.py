"""The tools of a Responses request: functions, custom tools, namespaces of them, and the tool search."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from server.protocols.common.encoding import Json
from server.protocols.common.fields import refusing_built_in_tools
from server.protocols.common.tools import ClientTool, FunctionDefinition, InputFormat, custom_tool

SEARCH_NAME = "tool_search"
_OWN_TYPES = ("function", "custom", "namespace", "tool_search")


def flat_name(namespace: str | None, name: str) -> str:
    """The name that the model sees."""
    return f"{namespace.rstrip('_')}__{name}" if namespace and namespace != name else name


class ResponsesTool(FunctionDefinition):
    type: Annotated[str, refusing_built_in_tools("shell", "local_shell", "apply_patch", "computer")] = "function"
    defer_loading: bool = False
    execution: Literal["server", "client"] = "server"  # of a tool search
    format: InputFormat = InputFormat()  # of a custom tool
    tools: list["ResponsesTool"] = Field(default_factory=list)  # of a namespace
    as_sent: SkipJsonSchema[Any] = None

    @classmethod
    def normalize(cls, data: Json) -> Json:
        as_sent = data | {"type": (kind := data.get("type") or "function")}
        if kind == "tool_search":
            data = data | {"name": SEARCH_NAME}
        elif kind not in _OWN_TYPES and data.get("name") and data.get("parameters"):
            data = data | {"type": "function"}
        elif kind not in _OWN_TYPES:  # a hosted tool, such as web_search: it is skipped, whatever its fields
            data = {"type": kind, "name": "hosted"}
        elif data.get("name") and isinstance(nested := data.get("function"), dict):
            data = nested | data
        return super().normalize(data) | {"as_sent": as_sent}

    @model_validator(mode="after")
    def _is_not_nested(self) -> Self:
        if any(tool.type == "namespace" for tool in self.tools):
            raise ValueError("a namespace cannot hold another")
        return self

    @cached_property
    def echo(self) -> msgspec.Raw:
        return msgspec.Raw(msgspec.json.encode(self.as_sent))

    @cached_property
    def client_tools(self) -> list[ClientTool]:
        if self.type == "namespace":
            return [tool._client_tool(self) for tool in self.tools if tool.type in ("function", "custom")]
        if self.type == "tool_search" and self.execution == "client":
            return [replace(self.as_client_tool(SEARCH_NAME, self.description), kind="search")]
        return [self._client_tool(None)] if self.type in ("function", "custom") else []

    def _client_tool(self, group: "ResponsesTool | None") -> ClientTool:
        # As at OpenAI, a deferred function outside any namespace is called in one of its own name.
        namespace = group.name if group else self.name if self.defer_loading and self.type == "function" else None
        name = flat_name(namespace, self.name)
        description = "\n".join(filter(None, [group.description if group else None, self.description]))
        if self.type == "custom":
            made = ClientTool(custom_tool(name, description, self.format), self.name, "custom")
        else:
            made = self.as_client_tool(name, description)
        definition = self.as_sent
        if group:
            definition = {
                "type": "namespace",
                "name": group.name,
                "description": group.description or "",
                "tools": [definition],
            }
        return replace(made, namespace=namespace, deferred_definition=definition if self.defer_loading else None)
