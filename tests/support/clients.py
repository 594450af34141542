"""Sends requests with the `openai` client to a router or a server, and collects the responses."""

import threading
from collections import defaultdict
from concurrent.futures import Future

from tests.support.servers import wait_until

DEFAULT_MESSAGES = [{"role": "user", "content": "Hello"}]


def run_in_background(function, *args, **kwargs):
    """Unlike an executor's, the thread is a daemon, so a request that never ends cannot block the exit."""
    future = Future()

    def run_function():
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return future


def send_request(target, *, model="tiny", stream=False, **fields):
    """Create a completion if `fields` has a prompt, and otherwise a chat completion."""
    if "prompt" in fields:
        resource, arguments = target.client.completions, {"prompt": fields.pop("prompt")}
    else:
        resource = target.client.chat.completions
        arguments = {"messages": fields.pop("messages", DEFAULT_MESSAGES)}
    if stream:
        arguments |= {"stream": True, "stream_options": {"include_usage": True}}
    return resource.create(model=model, **arguments, extra_body={"max_tokens": 4} | fields)


def start_endless_stream(target, **fields):
    """Return a started stream that occupies its server until it is closed."""
    return send_request(target, stream=True, max_tokens=32000, ignore_eos=True, **fields)


def collect_stream(stream):
    """Return a stream's choices and usage, in a form that does not depend on its chunk boundaries."""
    choices, identities, usage = defaultdict(lambda: defaultdict(list)), set(), None
    for chunk in (chunk.model_dump() for chunk in stream):
        identities.add((chunk["id"], chunk["created"]))
        usage = chunk["usage"] and {
            name: count for name, count in chunk["usage"].items() if "details" not in name
        }
        for part in chunk["choices"]:
            output, delta, logprobs = choices[part["index"]], part.get("delta", {}), part["logprobs"] or {}
            output["text"] += part.get("text") or delta.get("content") or ""
            output["reasoning"] += delta.get("reasoning") or ""
            output["role_and_reasons"] += filter(
                None, [delta.get("role"), part["finish_reason"], part.get("stop_reason")]
            )
            output["token_ids"] += (part.get("prompt_token_ids") or []) + (part.get("token_ids") or [])
            output["offsets"] += logprobs.get("text_offset") or []
            output["logprobs"] += logprobs.get("token_logprobs") or [
                entry["logprob"] for entry in logprobs.get("content") or []
            ]
            for call in delta.get("tool_calls") or []:
                output["calls"] += [(call["index"], call["function"]["name"])] if call["id"] else []
                output[f"arguments {call['index']}"] += call["function"]["arguments"]
    assert len(identities) == 1
    return {index: dict(output) for index, output in choices.items()}, usage


def wait_for_metric(target, name, expected, **labels):
    wait_until(lambda: target.get_metric(name, **labels) == expected, f"{name} to be {expected}")


def count_sequences(server):
    return server.get_metric("vllm:num_requests_running") + server.get_metric("vllm:num_requests_waiting")
