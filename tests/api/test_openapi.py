import jsonschema
import pytest

CHAT_FIELDS = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20, "temperature": 0}
OPTIONAL_FIELDS = {"prompt_logprobs": 1, "return_token_ids": True, "user": "me", "best_of": 1, "n": None}
TOOL_FIELDS = {"tools": [{"function": {"name": "f"}}], "tool_choice": "required"}


@pytest.fixture(scope="module")
def document(server):
    return server.http.get("/openapi.json").json()


def matches_schema(value, definition, document):
    schema = definition["content"]["application/json"]["schema"] | {"components": document["components"]}
    return jsonschema.Draft202012Validator(schema).is_valid(value)


@pytest.mark.parametrize(
    "path, body, status",
    [
        (
            "/v1/completions",
            {"prompt": "Hi there", "echo": True, "logprobs": 1, "stop": "e", **OPTIONAL_FIELDS},
            200,
        ),
        (
            "/v1/chat/completions",
            {"logprobs": True, "top_logprobs": 1, **CHAT_FIELDS, **TOOL_FIELDS, **OPTIONAL_FIELDS},
            200,
        ),
        ("/tokenize", {"prompt": "Hi"}, 200),
        ("/detokenize", {"tokens": [5]}, 200),
        ("/v1/models", None, 200),
        ("/version", None, 200),
        ("/v1/completions", {"prompt": "Hi", "best_of": 2}, 400),
        ("/v1/completions", {"prompt": "Hi", "unknown_field": 2}, 400),
        ("/v1/chat/completions", {**CHAT_FIELDS, "temperature": 3}, 400),
    ],
)
def test_requests_and_responses_match_the_document(server, document, path, body, status):
    ((method, operation),) = document["paths"][path].items()
    response = server.http.request(method, path, json=body)
    assert response.status_code == status
    assert matches_schema(response.json(), operation["responses"][str(status)], document)
    assert body is None or matches_schema(body, operation["requestBody"], document) == (status == 200)
