"""Backend discovery through EndpointSlices. The API server is a fake here, and real in tests/cluster."""

import os

import pytest
from kubernetes.aio.client import V1EndpointSlice

from pagetide.config import options
from pagetide.config.router import RouterConfig
from pagetide.errors import StartupError
from pagetide.router.discovery import get_ready_urls
from tests.router.fakes import FakeApiServer, serve_in_thread
from tests.support.clients import collect_stream, send_request, wait_for_metric
from tests.support.servers import run_router, wait_until

BACKENDS = "pagetide_router_backends"


def test_router_tracks_endpoint_slices(servers, start_proxy, exit_stack, tmp_path):
    api, first, second = (
        exit_stack.enter_context(serve_in_thread(FakeApiServer())),
        start_proxy(servers.tuned),
        start_proxy(servers.tuned),
    )
    environment = os.environ | {"KUBECONFIG": str(api.write_kubeconfig(tmp_path / "kubeconfig"))}
    environment.pop("KUBERNETES_SERVICE_HOST", None)
    api.is_up = False
    flags = "--service", "pods", "--namespace", "team", "--api-key", "unused"
    router = exit_stack.enter_context(run_router(*flags, wait=False, env=environment))
    router.wait_until_listening()
    router.http.headers["Authorization"] = "Bearer unused"
    wait_until(lambda: api.num_lists, "a failed list")
    assert [router.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
    api.is_up = True
    wait_until(lambda: router.http.get("/ready").is_success, "an empty list")

    num_lists = api.num_lists
    api.put_slice("a", first.url, ready=True)
    stream = send_request(router, stream=True, max_tokens=1000, ignore_eos=True)

    # A terminating pod gets no new requests, and an unlisted one still finishes its open requests.
    first.is_stalled = True
    api.put_slice("a", first.url, ready=True, terminating=True)
    wait_for_metric(router, BACKENDS, 0)
    api.delete_slice("a")
    api.put_slice("b", second.url, ready=True)
    wait_for_metric(router, BACKENDS, 1)
    first.is_stalled = False
    assert (
        send_request(router).usage.completion_tokens == 4
        and collect_stream(stream)[1]["completion_tokens"] == 1000
    )
    assert first.num_requests == second.num_requests == 1

    assert api.num_lists == num_lists  # Each change arrived as a watch event.

    api.is_up, num_lists = False, api.num_lists
    api.end_watches()
    wait_until(lambda: api.num_lists > num_lists, "a failed list")
    assert router.http.get("/ready").is_success and send_request(router).usage.completion_tokens == 4

    api.delete_slice("b", send_event=False)
    api.is_up = True
    wait_for_metric(router, BACKENDS, 0)


def test_get_ready_urls_follows_endpoint_conditions():
    ports = [{"name": "http", "port": 8000, "protocol": "TCP"}]
    endpoints = [
        {"addresses": ["10.0.0.1"], "conditions": {"ready": True, "serving": True, "terminating": False}},
        {"addresses": ["10.0.0.2"], "conditions": {"ready": False}},
        {"addresses": ["10.0.0.3"], "conditions": {}},  # Unknown means ready.
    ]
    slices = [
        {"addressType": "IPv4", "ports": ports, "endpoints": endpoints},
        {
            "addressType": "IPv6",
            "ports": ports,
            "endpoints": [{"addresses": ["fd00::1"], "conditions": {"ready": True}}],
        },
        {"addressType": "IPv4", "ports": None, "endpoints": None},  # of a Service with no pods
    ]
    assert get_ready_urls(map(V1EndpointSlice.from_dict, slices)) == {
        "http://10.0.0.1:8000",
        "http://10.0.0.3:8000",
        "http://[fd00::1]:8000",
    }


def test_dual_stack_pod_is_one_backend():
    def build_slice(address_type, ready_by_host):
        endpoints = [
            {"addresses": [host], "conditions": {"ready": ready}, "targetRef": {"uid": host[-1]}}
            for host, ready in ready_by_host.items()
        ]
        return V1EndpointSlice.from_dict(
            {"addressType": address_type, "ports": [{"port": 8000}], "endpoints": endpoints}
        )

    # Pod 2 is no longer ready, which only one slice shows so far. Pod 3 has no IPv4 address.
    ipv6 = build_slice("IPv6", {"fd00::1": True, "fd00::2": True, "fd00::3": True})
    ipv4 = build_slice("IPv4", {"10.0.0.1": True, "10.0.0.2": False})
    assert get_ready_urls([ipv6, ipv4]) == {"http://10.0.0.1:8000", "http://[fd00::3]:8000"}


@pytest.mark.parametrize(
    "values, message",
    [
        ({}, "Set either"),
        ({"backend": ["http://a"], "service": "a", "namespace": "b"}, "Set either"),
        ({"service": "a"}, "must be set together"),
        ({"backend": ["localhost:8001"]}, "cannot be 'localhost:8001'"),
        ({"backend": ["http://a:port"]}, "cannot be"),
        ({"backend": ["http://10..0.1"]}, "cannot be"),
        ({"backend": ["http://a/v2"]}, "cannot be"),
        ({"backend": ["http://a"], "api_key": [" "]}, "The API key is empty"),
    ],
)
def test_config_rejects_invalid_flags(values, message):
    with pytest.raises(StartupError, match=message):
        options.build_config(RouterConfig, values)


def test_backend_url_may_be_a_client_base_url():
    assert RouterConfig(backend=("http://a:1/v1/", "http://a:1")).backend_urls == {"http://a:1"}
