"""From a Chat Completions body to the internal request."""

from dataclasses import replace

from chat_templates.request import Call, JsonAnswer, Message, PatternAnswer, Tool, ToolChoice, TurnRequest
from server.errors import ApiError
from server.openai.chat_request import ChatMessage, ChatRequest, ResponseFormat
from server.service import Generation

_SAMPLING_FIELDS = {
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "logit_bias",
    "seed",
}


def turn_request(body: ChatRequest, is_eager_by_default: bool) -> TurnRequest:
    tools, answer = _tools(body), find_answer(body)[1]
    if body.continue_final_message and answer is not None:
        raise ApiError(400, "A message cannot be continued under a constraint on its text.", "continue_final_message")
    options = body.chat_template_kwargs
    if body.reasoning_effort is not None:
        effort = {} if body.reasoning_effort == "none" else {"reasoning_effort": body.reasoning_effort}
        options = {"enable_thinking": bool(effort), **effort, **options}
    is_eager = body.stream_options.eager_tool_arguments
    return TurnRequest(
        tuple(_message(message, f"messages[{index}]") for index, message in enumerate(body.messages)),
        tools,
        _tool_choice(body, tools),
        answer,
        stop_strings=tuple(stop for stop in body.stop if stop),
        stop_token_ids=frozenset(body.stop_token_ids),
        streams_arguments=body.stream and (is_eager_by_default if is_eager is None else is_eager),
        template_options=options,
        adds_generation_prompt=body.add_generation_prompt,
        continues_last_message=body.continue_final_message,
    )


def generation(body: ChatRequest) -> Generation:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
    sampling = body.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
    if body.logprobs:
        sampling["num_top_logprobs"] = body.top_logprobs
    max_tokens = body.max_completion_tokens or body.max_tokens
    return Generation(sampling, max_tokens, body.min_tokens, body.ignore_eos, body.n)


def _message(message: ChatMessage, path: str) -> Message:
    if message.role == "assistant":
        calls = tuple(Call(c.id, c.function.name, c.function.arguments) for c in message.tool_calls)
        return Message("assistant", message.content or message.refusal, message.reasoning, calls)
    if message.role == "tool":
        if message.tool_call_id is None:
            raise ApiError(400, "A tool message needs a 'tool_call_id'.", f"{path}.tool_call_id")
        return Message("tool", message.content or "", call_id=message.tool_call_id)
    if message.content is None:
        raise ApiError(400, f"A {message.role} message needs 'content'.", f"{path}.content")
    return Message("user" if message.role == "user" else "system", message.content)


def _tools(body: ChatRequest) -> tuple[Tool, ...]:
    tools: dict[str, Tool] = {}
    for index, function in enumerate(tool.function for tool in body.tools):
        if function.name in tools:
            raise ApiError(400, f"Two tools are named '{function.name}'.", f"tools[{index}].function.name")
        tool = Tool(function.name, function.description, is_strict=function.strict)
        tools[tool.name] = replace(tool, parameters=function.parameters or tool.parameters)
    return tuple(tools.values())


def _tool_choice(body: ChatRequest, tools: tuple[Tool, ...]) -> ToolChoice:
    wire = body.tool_choice
    if wire.type == "function":
        assert wire.function is not None
        choice = ToolChoice("required", (wire.function.name,), is_parallel=False)
    elif wire.type == "allowed_tools":
        assert wire.allowed_tools is not None
        names = tuple(tool.function.name for tool in wire.allowed_tools.tools)
        choice = ToolChoice(wire.allowed_tools.mode, names, body.parallel_tool_calls)
    else:
        choice = ToolChoice(wire.type, None, body.parallel_tool_calls)
    if unknown := set(choice.names or ()) - {tool.name for tool in tools}:
        raise ApiError(400, f"'tool_choice' names '{min(unknown)}', which is not in 'tools'.", "tool_choice")
    if choice.mode == "required" and (not tools or choice.names == ()):
        raise ApiError(400, "'tool_choice' requires a call, but there is no tool to call.", "tool_choice")
    return replace(choice, max_repeats=body.max_repeated_calls)


def find_answer(body: ChatRequest) -> tuple[str, JsonAnswer | PatternAnswer | None]:
    """The constraint on the reply's text, and the field that gives it."""
    vllm = body.structured_outputs
    found: list[tuple[str, JsonAnswer | PatternAnswer]] = []
    if answer := _response_format(body.response_format):
        found.append(("response_format", answer))
    if vllm.json_object:
        found.append(("structured_outputs.json_object", JsonAnswer()))
    schemas = {
        "structured_outputs.json": vllm.json_schema,
        "guided_json": body.guided_json,
        "json_schema": body.json_schema,
    }
    found += [(name, JsonAnswer(schema)) for name, schema in schemas.items() if schema is not None]
    regexes = {"structured_outputs.regex": vllm.regex, "guided_regex": body.guided_regex, "regex": body.regex}
    found += [(name, PatternAnswer("regex", (text,))) for name, text in regexes.items() if text]
    choices = {"structured_outputs.choice": vllm.choice, "guided_choice": body.guided_choice}
    found += [(name, PatternAnswer("choice", tuple(texts))) for name, texts in choices.items() if texts]
    grammars = {
        "structured_outputs.grammar": vllm.grammar,
        "guided_grammar": body.guided_grammar,
        "ebnf": body.ebnf,
        "grammar": body.grammar,
    }
    found += [(name, PatternAnswer("grammar", (text,))) for name, text in grammars.items() if text]
    if len(found) > 1:
        raise ApiError(400, f"'{found[0][0]}' and '{found[1][0]}' both constrain the reply; give one.", found[1][0])
    return found[0] if found else ("response_format", None)


def _response_format(wire: ResponseFormat) -> JsonAnswer | None:
    if wire.type == "text":
        return None
    if wire.json_schema is not None:
        return JsonAnswer(wire.json_schema.json_schema, wire.json_schema.description, wire.json_schema.strict)
    if wire.type == "json_schema" and wire.bare_schema is None:
        raise ApiError(400, "The type 'json_schema' needs the field 'json_schema'.", "response_format.json_schema")
    return JsonAnswer(wire.bare_schema)
