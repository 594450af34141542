QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def create_chat(server, messages=QUESTION, **fields):
    return server.client.chat.completions.create(model="smol", messages=messages, temperature=0, **fields)


def test_chat_stream_matches_non_streaming_response(server):
    response = create_chat(server)
    (choice,) = response.choices
    assert (response.object, choice.message.role, choice.finish_reason) == (
        "chat.completion",
        "assistant",
        "stop",
    )
    assert "Paris" in choice.message.content and "<|" not in choice.message.content

    chunks = list(create_chat(server, n=2, stream=True))
    assert {chunk.object for chunk in chunks} == {"chat.completion.chunk"}
    chunk_choices = [chunk.choices[0] for chunk in chunks]
    assert [(chunk_choice.index, chunk_choice.delta.role) for chunk_choice in chunk_choices[:2]] == [
        (0, "assistant"),
        (1, "assistant"),
    ]
    for index in range(2):
        indexed_choices = [chunk_choice for chunk_choice in chunk_choices if chunk_choice.index == index]
        assert (
            "".join(chunk_choice.delta.content for chunk_choice in indexed_choices) == choice.message.content
        )
        assert [chunk_choice.finish_reason for chunk_choice in indexed_choices] == [None] * (
            len(indexed_choices) - 1
        ) + ["stop"]


def test_max_completion_tokens_overrides_max_tokens(server):
    response = create_chat(server, max_tokens=5, max_completion_tokens=2)
    assert (response.usage.completion_tokens, response.choices[0].finish_reason) == (2, "length")


def test_text_parts_equal_plain_content(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    plain, with_parts = create_chat(server, max_tokens=3), create_chat(server, parts, max_tokens=3)
    assert (with_parts.choices, with_parts.usage.prompt_tokens) == (plain.choices, plain.usage.prompt_tokens)


def test_continue_final_message_extends_the_last_message(server):
    messages = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    assert (
        create_chat(server, messages, max_tokens=1, extra_body=fields).choices[0].message.content == " Paris"
    )
