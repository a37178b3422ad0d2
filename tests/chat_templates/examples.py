"""Short ways to write requests and calls, and to read a turn's events."""

import json

from chat_templates.events import CallArguments, CallStart, Text
from chat_templates.formats import FORMATS
from chat_templates.request import JsonAnswer, Message, Tool, ToolChoice, TurnRequest

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
SMALL = INTEGER | {"maximum": 1000}
REGIONS = {"enum": ["eu-west-1", "us-east-1"]}
HERMES = FORMATS["hermes"].forms[0]
REQUIRED = ToolChoice("required")
LONG_TEXT = " ".join(["word"] * 300)


def holding(required=("v",), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def asking(schema, **fields):
    return TurnRequest((Message("user", "Go."),), (Tool("go", parameters=schema), Tool("get_time")), **fields)


def answering(schema, **fields):
    return TurnRequest((Message("user", "Go."),), answer=JsonAnswer(schema), **fields)


def call(arguments, name="go"):
    return HERMES.head(name) + arguments + HERMES.after_arguments[0]


def calls_of(events):
    starts = [event.name for event in events if isinstance(event, CallStart)]
    return list(zip(starts, [json.loads(e.text) for e in events if isinstance(e, CallArguments)], strict=True))


def text_of(events):
    return "".join(event.text for event in events if isinstance(event, Text))


def outcomes(events):
    return [(conflict.path, conflict.keyword, conflict.outcome) for conflict in events[-1].conflicts]
