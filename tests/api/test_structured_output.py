"""Structured output, reasoning and tool calls, on a model that was trained for none of them."""

import json
import re
from typing import Literal

import pydantic
import pytest

from tests.support.tagged_model import TAGS

QUESTION = [{"role": "user", "content": "Is it warm in Paris?"}]


class Location(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


class Trip(pydantic.BaseModel):
    to: Location


def build_tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


WEATHER = build_tool("weather", parameters=Location.model_json_schema())
CLOCK = build_tool("clock")


def build_request(*, thinking=None, extra_body=None, **fields):
    extra_body = {"chat_template_kwargs": {"enable_thinking": thinking}} | (extra_body or {})
    return {
        "model": "",
        "messages": QUESTION,
        "temperature": 0,
        "max_tokens": 50,
        "extra_body": extra_body,
    } | fields


def create_chat(server, **fields):
    return server.client.chat.completions.create(**build_request(**fields)).choices[0]


def test_openai_client_parses_json_schema_output(small_server):
    response = small_server.client.chat.completions.parse(
        **build_request(thinking=False), response_format=Trip
    )
    assert isinstance(response.choices[0].message.parsed, Trip)
    assert "reasoning" not in response.choices[0].message.model_extra


@pytest.mark.parametrize(
    "extra_body, pattern",
    [
        ({"structured_outputs": {"regex": r"\d{2}/\d"}}, "[0-9]{2}/[0-9]"),
        ({"structured_outputs": {"choice": ['"a"|', "b\n"]}}, r'"a"\||b\n'),
        ({"structured_outputs": {"grammar": 'root ::= "x" [yz]'}}, "x[yz]"),
        ({"structured_outputs": {"grammar": 'start: "(" /[ab]/ ")"'}}, r"\([ab]\)"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
        ({"guided_choice": ["up"]}, "up"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"107": 100, "109": 100}}, r"\{\}"),
    ],
)
def test_structured_output_matches_each_format(server, extra_body, pattern):
    (choice,) = server.client.completions.create(
        model="smol", prompt="Say:", seed=1, extra_body=extra_body
    ).choices
    assert re.fullmatch(pattern, choice.text) and choice.finish_reason == "stop"


def test_structured_output_starts_after_reasoning(small_server):
    extra_body = {"structured_outputs": {"choice": ["warm!", "cold!"]}}
    truncated = create_chat(
        small_server, thinking=True, extra_body=extra_body, max_tokens=6, logit_bias={TAGS["</think>"]: -100}
    )
    assert (truncated.message.content, truncated.finish_reason) == (None, "length") and len(
        truncated.message.reasoning
    ) > 6
    finished = create_chat(
        small_server, thinking=True, extra_body=extra_body, logit_bias={TAGS["</think>"]: 100}
    )
    assert finished.message.content in ("warm!", "cold!") and finished.finish_reason == "stop"


@pytest.mark.parametrize(
    "fields, name, finish_reason",
    [
        ({"tools": [WEATHER], "tool_choice": "required"}, "weather", "tool_calls"),
        ({"tools": [WEATHER, CLOCK], "tool_choice": CLOCK}, "clock", "stop"),
        (
            {"tools": [build_tool("clock", strict=True)], "logit_bias": {TAGS["<tool_call>"]: 100}},
            "clock",
            "tool_calls",
        ),
    ],
    ids=["required", "named", "auto"],
)
def test_streamed_tool_calls_match_non_streaming_response(small_server, fields, name, finish_reason):
    fields = build_request(thinking=False, parallel_tool_calls=False, **fields)
    (non_streaming,) = small_server.client.chat.completions.create(**fields).choices
    (call,) = non_streaming.message.tool_calls
    assert (call.function.name, call.type, non_streaming.message.content) == (name, "function", None)
    assert json.loads(call.function.arguments) in (
        [{}] if name == "clock" else [{"city": "Paris"}, {"city": "Rome"}]
    )

    chunk_choices = [
        chunk.choices[0] for chunk in small_server.client.chat.completions.create(**fields, stream=True)
    ]
    first, *rest = call_deltas = [
        call_delta for chunk_choice in chunk_choices for call_delta in chunk_choice.delta.tool_calls or ()
    ]
    assert (first.index, first.function.name) == (0, name) and first.id
    assert not any(call_delta.id or call_delta.function.name for call_delta in rest)
    assert "".join(call_delta.function.arguments for call_delta in call_deltas) == call.function.arguments
    assert non_streaming.finish_reason == chunk_choices[-1].finish_reason == finish_reason


def test_truncated_tool_call_finishes_with_length(small_server):
    choice = create_chat(small_server, thinking=False, tools=[WEATHER], tool_choice="required", stop="city")
    assert (choice.message.tool_calls[0].function.arguments, choice.finish_reason) == ('{"', "length")


def test_auto_tool_choice_allows_text(small_server):
    choice = create_chat(small_server, tools=[WEATHER], max_tokens=4)
    assert choice.message.content and choice.message.tool_calls is None


def test_previous_tool_arguments_reach_the_template_as_objects(small_server):
    call = {"id": "1", **build_tool("weather", arguments='{"city":"Rome"}')}
    messages = [*QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Sun"}]
    tokens = small_server.http.post("/tokenize", json={"messages": messages, "tools": [WEATHER]}).json()[
        "tokens"
    ]
    prompt = small_server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert "tags: weather" in prompt and '"arguments": {"city": "Rome"}' in prompt
