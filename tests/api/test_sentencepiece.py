"""A model with a SentencePiece tokenizer like Llama 2's, whose files have a BOM and CRLF line endings."""

import json

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.servers import run_server
from tests.support.tagged_model import write_sentencepiece_tokenizer

TEMPLATE = "{{ bos_token }}{% for message in messages %}\n{{ message.content }}\n{% endfor %}"
SPACE_A, BOS, EOS = 258, 259, 260


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model_directory = write_sentencepiece_tokenizer(tmp_path_factory.mktemp("model"))
    write_checkpoint(model_directory, max_shard_size="200KB", bos_token_id=BOS, eos_token_id=EOS)
    (model_directory / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": {"content": "<s>"}}, indent=2)
    )
    (model_directory / "chat_template.jinja").write_text(TEMPLATE)
    for path in [*model_directory.glob("*.json"), model_directory / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    with run_server("--dtype", "float32", model=model_directory) as server:
        yield server


def create_completion(server, prompt="a", **fields):
    return server.client.completions.create(model="", prompt=prompt, temperature=0, **fields)


@pytest.mark.parametrize(
    "token_id, text", [(SPACE_A, " a a"), (0xFF, "\ufffd\ufffd"), (0xC3, "\ufffd\ufffd")]
)
def test_leading_space_is_kept_and_invalid_bytes_are_replaced(server, token_id, text):
    fields = {"max_tokens": 2, "logit_bias": {token_id: 100}}
    assert create_completion(server, **fields).choices[0].text == text
    assert (
        "".join(chunk.choices[0].text for chunk in create_completion(server, **fields, stream=True)) == text
    )


@pytest.mark.parametrize("prompt", ["a a", " a a", "a é😀 a", [BOS, SPACE_A, SPACE_A]])
def test_offsets_point_into_the_echoed_text(server, prompt):
    (choice,) = create_completion(
        server, prompt, max_tokens=1, logit_bias={SPACE_A: 100}, echo=True, logprobs=0
    ).choices
    assert choice.logprobs.tokens[-2:] == [" a", " a"]
    assert [choice.text[offset:] for offset in choice.logprobs.text_offset[-2:]] == [" a a", " a"]
    assert choice.logprobs.text_offset == sorted(choice.logprobs.text_offset)


def test_chat_prompt_has_one_bos_and_no_bom_or_carriage_return(server):
    body = {"messages": [{"role": "user", "content": "a"}], "return_token_strs": True}
    assert server.http.post("/tokenize", json=body).json()["token_strs"] == ["<s>", "▁a", "<0x0A>"]


@pytest.mark.parametrize("text", ["a é", " a"])
def test_structured_output_is_exact(server, text):
    (choice,) = create_completion(server, extra_body={"structured_outputs": {"choice": [text]}}).choices
    assert (choice.text, choice.finish_reason) == (text, "stop")
