"""A small real service, and `openai` clients that never retry, so that a failed request fails the test."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai

from pagetide.sockets import format_address
from tests.cluster.kubectl import get_pod_url, load_example, wait_until

# The test cluster enforces no CPU limits, so replicas would each start a thread for every core.
ONE_THREAD = {"name": "OMP_NUM_THREADS", "value": "1"}
# The only output that `stream_count` allows, so a lost or repeated token is detected despite rounding.
COUNT = " ".join(map(str, range(1, 21)))


def build_offline_service(**changes):
    service = load_example("volume")
    spec = service["spec"]
    spec["env"] = [ONE_THREAD]
    spec["resources"]["requests"] = {"cpu": "100m", "memory": "1Gi"}  # so that rollouts fit on a small node
    for field, values in changes.items():
        spec[field] = spec.get(field, {}) | values
    return service


def create_client(namespace, name, api_key="none", **options):
    """A client that goes through the Service."""
    namespace.kubectl("wait", f"llmservice/{name}", "--for=condition=Ready", "--timeout=3m")
    address = f"http://{format_address(namespace.get('service', name)['spec']['clusterIP'], 8000)}"

    def is_reachable():  # kube-proxy sees a ready pod slightly later than the operator does.
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{address}/ready").is_success

    wait_until(is_reachable)
    return openai.OpenAI(base_url=f"{address}/v1", api_key=api_key, max_retries=0, timeout=180, **options)


def get_metric(pod, name):
    lines = httpx.get(f"{get_pod_url(pod)}/metrics", timeout=30).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def ask_capital(client, model):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    response = client.chat.completions.create(model=model, messages=question, temperature=0, max_tokens=16)
    return response.choices[0].message.content


def stream_count(client, on_text=lambda: None):
    """Streams one response, and checks that it is complete."""
    chunks = client.chat.completions.create(
        model="smollm2",
        messages=[{"role": "user", "content": "Count to twenty."}],
        stream=True,
        extra_body={"structured_outputs": {"choice": [COUNT]}},
    )
    text = ""
    for chunk in chunks:
        if delta := chunk.choices[0].delta.content:
            text += delta
            on_text()
    assert (text, chunk.choices[0].finish_reason) == (COUNT, "stop")


@contextlib.contextmanager
def generate_load(client, clients):
    """Yields a list that grows by one with each complete response."""
    stop, responses = threading.Event(), []

    def send_until_stopped():
        while not stop.is_set():
            responses.append(stream_count(client))

    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(send_until_stopped) for _ in range(clients)]
        try:
            yield responses
        finally:
            stop.set()
            for future in futures:
                future.result()
