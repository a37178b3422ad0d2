"""Tool catalogs, questions and the calls that answer them, all made up here from a seed.

As in real calls, most values are quoted from the question, while dates change their form and some
values appear nowhere in it. No model wrote these replies.
"""

import calendar
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from chat_templates.request import Message, Tool, TurnRequest


class _Kind(NamedTuple):
    schema: dict[str, Any]
    draw: Callable[[random.Random], tuple[str, Any]]  # how the question says it, and the argument


def _words(*lists: str) -> _Kind:
    def draw(rng: random.Random) -> tuple[str, str]:
        text = " ".join(rng.choice(options.split("|")) for options in lists)
        return text, text

    return _Kind({"type": "string"}, draw)


def _number(low: int, high: int) -> _Kind:
    return _Kind({"type": "integer"}, lambda rng: (str(number := rng.randint(low, high)), number))


def _one_of(**phrases: str) -> _Kind:
    return _Kind({"type": "string", "enum": list(phrases)}, lambda rng: rng.choice(list(phrases.items()))[::-1])


def _flag(yes: str, no: str) -> _Kind:
    return _Kind({"type": "boolean"}, lambda rng: rng.choice([(yes, True), (no, False)]))


def _draw_date(rng: random.Random) -> tuple[str, str]:
    year, month, day = rng.randint(2025, 2029), rng.randint(1, 12), rng.randint(1, 28)
    return f"{day} {calendar.month_name[month]} {year}", f"{year}-{month:02}-{day:02}"


_DATE = _Kind({"type": "string"}, _draw_date)
_CITY = _words("Oslo|Lima|Accra|Hanoi|Perth|Quito|Porto|Osaka|Tunis|Denver|Krakow|Mumbai|Nairobi|Calgary|Valencia")
_PERSON = _words("Ada|Bram|Chen|Dara|Emil|Farah|Goran|Hana|Ivo|Jude", "Berg|Costa|Dunn|Ito|Khan|Lund|Moreau|Novak")
_TOPIC = _words(
    "late|missing|yearly|revised|urgent|draft", "budget|shipment|invoice|contract|audit", "review|notes|plan"
)
_PATH = _Kind({"type": "string"}, lambda rng: (path := f"src/{_TOPIC.draw(rng)[0].replace(' ', '_')}.py", path))

# name: (question, arguments)
_TOOLS: dict[str, tuple[str, dict[str, _Kind]]] = {
    "get_forecast": (
        "What will the weather be in {city} on {date}? I think in {unit}.",
        {"city": _CITY, "date": _DATE, "unit": _one_of(celsius="Celsius", fahrenheit="Fahrenheit")},
    ),
    "search_flights": (
        "Find {passengers} seats from {origin} to {destination} on {departure_date}, {cabin}.",
        {
            "origin": _CITY,
            "destination": _CITY,
            "departure_date": _DATE,
            "passengers": _number(2, 6),
            "cabin": _one_of(economy="as cheap as can be", business="in business class"),
        },
    ),
    "book_hotel_room": (
        "{guest_name} needs a room in {city} for {nights} nights from {check_in}, {with_breakfast}.",
        {
            "guest_name": _PERSON,
            "city": _CITY,
            "check_in": _DATE,
            "nights": _number(2, 14),
            "with_breakfast": _flag("breakfast included", "without meals"),
        },
    ),
    "create_calendar_event": (
        "Set up {duration_minutes} minutes with {attendee} on {date} about the {title}.",
        {"title": _TOPIC, "date": _DATE, "duration_minutes": _number(15, 120), "attendee": _PERSON},
    ),
    "open_support_ticket": (
        "File a ticket on the {summary} for {assignee}. It {priority}.",
        {"summary": _TOPIC, "assignee": _PERSON, "priority": _one_of(low="can wait", high="blocks us")},
    ),
    "read_file": (
        "Show me {path} from line {start_line}, {line_count} lines of it.",
        {"path": _PATH, "start_line": _number(1, 900), "line_count": _number(5, 80)},
    ),
    "search_documents": (
        "Look up the {query} since {modified_after}, {include_archived}. {limit} hits are enough.",
        {
            "query": _TOPIC,
            "modified_after": _DATE,
            "include_archived": _flag("old folders too", "live folders only"),
            "limit": _number(3, 50),
        },
    ),
    "transfer_money": (
        "Send {amount} {currency} to {recipient} for the {reference}.",
        {
            "recipient": _PERSON,
            "amount": _number(10, 9000),
            "currency": _one_of(EUR="euros", USD="dollars", JPY="yen"),
            "reference": _TOPIC,
        },
    ),
    "calculate_loan_payment": (
        "What do I pay a month on {principal} over {years} years at {rate_percent} percent?",
        {"principal": _number(5000, 900000), "rate_percent": _number(1, 12), "years": _number(2, 30)},
    ),
    "track_parcel": (
        "Where is parcel {tracking_number}? It goes to {recipient} in {city}.",
        {"tracking_number": _number(10**8, 10**9), "recipient": _PERSON, "city": _CITY},
    ),
}


class Exchange(NamedTuple):
    request: TurnRequest
    name: str
    arguments: dict[str, Any]


def exchanges(count: int, num_catalogs: int, tools_per_catalog: int) -> list[Exchange]:
    return list(itertools.islice(endless_exchanges(num_catalogs, tools_per_catalog), count))


def endless_exchanges(num_catalogs: int, tools_per_catalog: int) -> Iterator[Exchange]:
    rng = random.Random(0)
    catalogs = [tuple(map(_tool, rng.sample(list(_TOOLS), tools_per_catalog))) for _ in range(num_catalogs)]
    for tools in itertools.cycle(catalogs):
        name = rng.choice(tools).name
        question, kinds = _TOOLS[name]
        drawn = {key: kind.draw(rng) for key, kind in kinds.items()}
        message = Message("user", question.format(**{key: said for key, (said, _) in drawn.items()}))
        arguments = {key: value for key, (_, value) in drawn.items()}
        yield Exchange(TurnRequest((message,), tools), name, arguments)


def documented(name: str) -> Tool:
    """The tool with longer descriptions and an option that no call uses: about 1,200 bytes of JSON, as in BFCL."""
    tool = _tool(name)
    properties = {
        key: schema | {"description": f"{schema['description']} Never guess it from earlier, unrelated requests."}
        for key, schema in tool.parameters["properties"].items()
    }
    properties["locale"] = {"type": "string", "description": "The language of the result, such as 'en-GB' or 'pt-BR'."}
    description = f"{tool.description} It returns a JSON object with a status, an id and the values that it was given."
    return Tool(name, description, tool.parameters | {"properties": properties})


def _tool(name: str) -> Tool:
    action, kinds = name.replace("_", " "), _TOOLS[name][1]
    properties = {
        key: kind.schema
        | {"description": f"The {key.replace('_', ' ')} to use when you {action}, as the user gave it."}
        for key, kind in kinds.items()
    }
    parameters = {"type": "object", "properties": properties, "required": list(kinds)[:2]}
    return Tool(name, f"Call this to {action}. Ask the user first if a required value is missing.", parameters)
