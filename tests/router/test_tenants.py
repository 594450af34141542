"""Each API key is a tenant, with its own prefix cache and its own usage counters."""

import json
import uuid

import msgspec
import pytest

from pagetide.http.auth import ANONYMOUS, MAX_CACHE_SALT_LENGTH, Authenticator
from pagetide.inputs.json_input import read_json
from pagetide.protocol import router as protocol
from pagetide.protocol.endpoints import ENDPOINTS
from pagetide.protocol.prefix_index import PrefixIndex
from pagetide.router.request import parse_request
from tests.support.clients import collect_stream, send_request

ALICE, BOB = "key-of-alice", "key-of-bob"
KEY_FLAGS = "--api-key", "unused", ALICE, BOB


def create_prompt():
    return f"{uuid.uuid4().hex} " + "My PIN is 4821. " * 100


def get_tenant(key):
    return Authenticator([key]).authenticate("/v1/completions", f"Bearer {key}".encode())


def post_completion(target, key, **fields):
    headers = {"Authorization": f"Bearer {key}"}
    return target.http.post("/v1/completions", json={"max_tokens": 1} | fields, headers=headers)


def count_cached_tokens(target, key, prompt, **fields):
    response = post_completion(target, key, prompt=prompt, **fields).raise_for_status()
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("is_routed", [False, True])
def test_prefix_cache_is_isolated_by_api_key(servers, start_router, is_routed):
    target, prompt = start_router([servers.base], *KEY_FLAGS) if is_routed else servers.base, create_prompt()
    assert count_cached_tokens(target, ALICE, prompt) == 0
    assert count_cached_tokens(target, BOB, prompt) == 0
    assert count_cached_tokens(target, BOB, prompt, cache_salt=get_tenant(ALICE).scope_cache_salt("")) == 0
    assert count_cached_tokens(target, ALICE, prompt, cache_salt="another") == 0
    assert count_cached_tokens(target, ALICE, prompt, cache_salt=None) > 0
    assert ALICE not in target.log + servers.base.log + target.http.get("/metrics").text

    for cache_salt, expected_status in [
        ("é" * MAX_CACHE_SALT_LENGTH, 200),
        ("a" * (MAX_CACHE_SALT_LENGTH + 1), 400),
        (7, 400),
    ]:
        assert post_completion(target, BOB, prompt="a", cache_salt=cache_salt).status_code == expected_status


def test_routers_and_servers_agree_on_a_tenant_whatever_their_key_order(servers, start_router):
    backends = [servers.base, servers.tuned]
    first, second = start_router(backends, *KEY_FLAGS), start_router(backends, "--api-key", BOB, ALICE)
    prompts = [create_prompt() for _ in range(3)]
    assert not any(count_cached_tokens(first, ALICE, prompt) for prompt in prompts)
    # Without prefix affinity, this order sends two of the prompts to the other backend.
    assert all(count_cached_tokens(second, ALICE, prompts[index]) for index in (1, 0, 2))
    assert any(count_cached_tokens(backend, ALICE, prompts[0]) for backend in backends)


def test_resumed_stream_stays_in_its_tenants_cache(servers, start_router, start_proxy):
    router = start_router([start_proxy(servers.base, max_frames=1)], *KEY_FLAGS, "--max-retries", "1000")
    prompt, router.client.api_key = create_prompt(), ALICE
    collect_stream(send_request(router, prompt=prompt, stream=True, max_tokens=24, ignore_eos=True))
    assert router.get_metric("pagetide_router_losses_total") > 0
    assert count_cached_tokens(servers.base, "unused", prompt) == 0  # the key that the router sends
    assert count_cached_tokens(servers.base, ALICE, prompt) > 0


def test_routed_request_without_a_scoped_salt_reaches_no_tenants_cache(servers):
    """A 0.3.0 router sends such requests, and so can any client whose key the server accepts."""
    prompt = create_prompt()
    count_cached_tokens(servers.base, ALICE, prompt)
    routed_request = protocol.RoutedRequest(json.dumps({"prompt": prompt, "max_tokens": 1}).encode())
    response = servers.base.http.post(
        "/routed/v1/completions",
        content=msgspec.msgpack.encode(routed_request),
        headers={"Content-Type": protocol.MEDIA_TYPE, "Authorization": f"Bearer {ALICE}"},
    )
    (frame,) = protocol.FrameDecoder().feed(response.content)
    assert json.loads(frame.payload)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_appended_salt_does_not_count_against_max_body_bytes(servers, start_router):
    body = b'{"prompt": "a", "max_tokens": 1}'.ljust(4 * 2**20 - 1).replace(b"}", b" ") + b"}"
    response = start_router([servers.base]).http.post(
        "/v1/completions", content=body, headers={"Content-Type": "application/json"}
    )
    assert response.status_code == 200


def test_prefix_index_matches_only_within_a_tenant():
    body = json.dumps({"prompt": create_prompt()}).encode()
    alice, bob = (
        parse_request(body, get_tenant(key), ENDPOINTS["/v1/completions"]).prefix_hashes
        for key in (ALICE, BOB)
    )
    index = PrefixIndex()
    index.add(alice, 10**6)
    assert index.count_cached_tokens(alice) > 0 and index.count_cached_tokens(bob) == 0


@pytest.mark.parametrize(
    "body, cache_salt",
    [
        (b"{}", ""),
        (b" {\n} \r\n", ""),
        (b'{"prompt": "}", "metadata": {"cache_salt": "a"}}\n', ""),
        (b'{"cache_salt": "a", "cache_salt": "b"}', "b"),
        (rb'{"cache\u005fsalt": "\u0061"}', "a"),
    ],
)
def test_router_overrides_every_spelling_of_cache_salt(body, cache_salt):
    tenant = get_tenant(ALICE)
    forwarded = parse_request(body, tenant, ENDPOINTS["/v1/completions"]).body
    expected = json.loads(body) | {"cache_salt": tenant.scope_cache_salt(cache_salt)}
    assert read_json(forwarded, "The body") == expected
    assert parse_request(body, ANONYMOUS, ENDPOINTS["/v1/completions"]).body == body


def test_usage_is_counted_once_for_each_tenant(servers, start_router, start_proxy):
    router = start_router([start_proxy(servers.base, max_frames=2)], *KEY_FLAGS, "--max-retries", "1000")
    prompt, router.client.api_key = create_prompt(), ALICE
    bob_usages = [
        post_completion(router, BOB, prompt=prompt, n=n, max_tokens=3, ignore_eos=True).json()["usage"]
        for n in (1, 2)
    ]
    assert post_completion(router, BOB, prompt=prompt, temperature=-1).status_code == 400
    # Alice's stream is resumed several times, and does not ask for its usage.
    options = {"max_tokens": 64, "extra_body": {"ignore_eos": True}}
    list(router.client.completions.create(model="tiny", prompt=prompt, stream=True, **options))
    assert router.get_metric("pagetide_router_losses_total") > 0

    def get_token_counts(tenant):
        return [
            router.get_metric("pagetide_tenant_tokens_total", tenant=tenant, model_name="tiny", type=kind)
            for kind in ("prompt", "cached", "output")
        ]

    num_prompt_tokens = bob_usages[0]["prompt_tokens"]
    num_cached_tokens = bob_usages[1]["prompt_tokens_details"]["cached_tokens"]
    assert num_cached_tokens > 0
    assert get_token_counts("key-2") == [num_prompt_tokens, 0, 64]
    assert get_token_counts("key-3") == [2 * num_prompt_tokens, num_cached_tokens, 9]
