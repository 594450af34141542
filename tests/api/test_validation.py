import json

import openai
import pytest

MESSAGES = [{"role": "user", "content": "Hello"}]
# Long enough to overflow llguidance's stack.
REFERENCE_CHAIN = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(7000)} | {"7000": {}}


def post_json(server, path, content):
    return server.http.post(path, content=content, headers={"Content-Type": "application/json"})


def assert_rejected(response, status, param, expected_message):
    assert response.status_code == status
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert (error["param"], error["code"]) == (param, status)
    assert expected_message in error["message"]


@pytest.mark.parametrize(
    "name, value, expected_message",
    [
        ("prompt", None, "required"),
        ("prompt", "", "empty"),
        ("prompt", [], "empty"),
        ("prompt", ["fine", ""], "empty"),
        ("prompt", ["text", 3], "a list of token ids"),
        ("prompt", [49152], "vocabulary"),
        ("prompt", [[-1]], "vocabulary"),
        ("prompt", [10**30], "vocabulary"),
        ("prompt", [5] * 2048, "maximum context length is 2048"),
        pytest.param("prompt", "word " * 10_000, "maximum context length is 2048", id="long text"),
        pytest.param("prompt", "1" * 4_000_000, "2048 tokens, and the prompt has many more", id="huge text"),
        ("prompt", ["a"] * 4097, "at most 4096"),
        ("stop_token_ids", [49152], "vocabulary"),
        ("logit_bias", {"49152": 1}, "vocabulary"),
        ("temperature", 2.1, "less than or equal to 2"),
        ("temperature", "nan", "finite"),
        ("top_p", 0, "greater than 0"),
        ("max_tokens", 0, "unless echo"),
        ("min_tokens", 17, "above max_tokens"),
        ("seed", 2**63, "less than"),
        ("n", 129, "128"),
        ("stop", ["a"] * 65, "64"),
        ("logprobs", 21, "--max-logprobs"),
        ("prompt_logprobs", 21, "--max-logprobs"),
        ("truncate_prompt_tokens", 0, "greater than or equal to 1"),
        ("guided_whitespace_pattern", " ", "is not supported"),
        ("guided_regex", "(", "regex cannot be used"),
        ("guided_json", "{", "not valid JSON"),
        ("guided_json", "[]", "must be a JSON object"),
        ("response_format", {"type": "json_schema"}, "needs json_schema.schema"),
        (
            "response_format",
            {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}},
            "cannot be used",
        ),
        ("structured_outputs", {}, "exactly one"),
        ("structured_outputs", {"regex": "a", "choice": ["a"]}, "exactly one"),
        ("structured_outputs", {"choice": []}, "at least 1"),
        ("structured_outputs", {"grammar": "start: missing"}, "cannot be used"),
        ("structured_outputs", {"grammar": "???"}, "neither Lark nor GBNF"),
        ("structured_outputs", {"json": {"$ref": "other.json"}}, "cannot be used"),
        ("structured_outputs", {"regex": "a" * 300_000}, "at most 262144 bytes"),
        ("structured_outputs", {"json": {"$ref": "#/$defs/0", "$defs": REFERENCE_CHAIN}}, "too complex"),
        ("best_of", 2, "best_of is not supported"),
        ("suffix", "the end", "suffix is not supported"),
    ],
)
def test_invalid_completion_field_is_rejected(server, name, value, expected_message):
    response = post_json(server, "/v1/completions", json.dumps({"prompt": "Hello", name: value}))
    assert_rejected(response, 400, name, expected_message)


@pytest.mark.parametrize(
    "name, value, expected_message",
    [
        ("messages", [], "at least one"),
        ("messages", [{"content": "Hello"}], "messages.0.role"),
        ("messages", [{"role": "user", "content": [{"type": "image_url"}]}], "image_url"),
        ("continue_final_message", True, "add_generation_prompt"),
        ("messages", [{"role": "assistant", "tool_calls": "f()"}], "tool_calls"),
        ("top_logprobs", 2, "needs logprobs"),
        ("tool_choice", "required", "needs tools"),
        ("tool_choice", "always", '"required"'),
        ("tool_choice", {"type": "function", "function": {"name": "f"}}, "not in tools"),
        ("tools", [{"type": "function"}], "tools.0.function"),
    ],
)
def test_invalid_chat_field_is_rejected(server, name, value, expected_message):
    response = post_json(server, "/v1/chat/completions", json.dumps({"messages": MESSAGES, name: value}))
    assert_rejected(response, 400, name, expected_message)


@pytest.mark.parametrize(
    "content, expected_message",
    [
        pytest.param("{", "not valid JSON", id="truncated"),
        pytest.param("[]", "JSON object", id="a list"),
        pytest.param("", "not valid JSON", id="empty"),
        pytest.param(b'{"prompt": "\xff"}', "UTF-8", id="not UTF-8"),
        pytest.param(r'{"prompt": "a", "cache_salt": "\udc00"}', "surrogate", id="lone surrogate"),
        pytest.param("[" * 65 + "]" * 65, "64 levels", id="deep"),
        pytest.param("[" * 200_000, "64 levels", id="very deep"),
        pytest.param("[" + "[]," * 500_000 + "[]]", "262144 arrays", id="very wide"),
    ],
)
def test_malformed_body_is_rejected(server, content, expected_message):
    assert_rejected(post_json(server, "/v1/completions", content), 400, None, expected_message)


def test_unknown_model_or_path_returns_404(server):
    with pytest.raises(openai.NotFoundError, match="'gpt-4' is not served here"):
        server.client.chat.completions.create(model="gpt-4", messages=MESSAGES, stream=True)
    assert_rejected(server.http.get("/v1/nothing"), 404, None, "Not Found")


def test_no_op_field_values_are_accepted(server):
    no_op_fields = {
        "best_of": 1,
        "echo": False,
        "logprobs": None,
        "stop": None,
        "n": None,
        "user": "me",
        "suffix": "",
    }
    response = server.http.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 1, **no_op_fields})
    assert response.json()["usage"]["completion_tokens"] == 1


def test_body_with_byte_order_mark_is_accepted(server):
    assert post_json(server, "/tokenize", '{"prompt": "Hi"}'.encode("utf-8-sig")).json()["count"] == 1


@pytest.mark.parametrize("chunked", [False, True])
def test_oversized_body_returns_413(server, chunked):
    body = b" " * (4 * 2**20 + 1)
    response = post_json(server, "/v1/completions", iter([body]) if chunked else body)
    assert_rejected(response, 413, None, "--max-body-bytes")


@pytest.mark.parametrize(
    "fields, param, expected_message",
    [
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex", "only one"),
        ({"guided_regex": "a", "min_tokens": 1}, "min_tokens", "constrained"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 2048}, "truncate_prompt_tokens", "keep nothing"),
        ({"prompt": [5] * 2000, "n": 128, "prompt_logprobs": 20}, "prompt_logprobs", "fewer prompts"),
    ],
)
def test_conflicting_fields_are_rejected(server, fields, param, expected_message):
    assert_rejected(
        server.http.post("/v1/completions", json={"prompt": "Hi"} | fields), 400, param, expected_message
    )


def test_tools_are_rejected_if_the_template_ignores_them(server):
    with pytest.raises(openai.BadRequestError, match="--tool-call-parser"):
        tools = [{"type": "function", "function": {"name": "f"}}]
        server.client.chat.completions.create(model="smol", messages=MESSAGES, tools=tools)


def test_long_request_id_is_rejected(server):
    response = server.http.post("/v1/completions", json={"prompt": "Hi"}, headers={"X-Request-Id": "x" * 257})
    assert_rejected(response, 400, None, "X-Request-Id")
