"""What KubeClient sends, and the errors that it raises, against a mock API server on loopback."""

import asyncio
import contextlib

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from kubernetes.aio.client import Configuration

from pagetide_operator.kube.client import ApiError, KubeClient

DEPLOYMENT = {"kind": "Deployment", "metadata": {"namespace": "team", "name": "chat", "resourceVersion": "2"}}


def call_api(call, response):
    """Return the result of `call(client)`, and the request that the server received."""
    requests = []

    async def handle_request(request):
        requests.append(request)
        return response

    async def run_client():
        async with RawTestServer(handle_request) as server:
            configuration = Configuration(host=str(server.make_url("")))
            async with contextlib.aclosing(KubeClient(configuration)) as client:
                return await call(client)

    return asyncio.run(run_client()), requests[0]


def test_apply_sends_forced_server_side_apply():
    result, request = call_api(lambda client: client.apply(DEPLOYMENT, None), web.json_response(DEPLOYMENT))
    assert result == DEPLOYMENT
    assert (request.method, request.path) == ("PATCH", "/apis/apps/v1/namespaces/team/deployments/chat")
    assert request.query == {"fieldManager": "pagetide", "force": "true"}
    assert request.content_type == "application/apply-patch+yaml"


def test_get_returns_none_for_missing_object():
    result, request = call_api(lambda client: client.get("Pod", "team", "a"), web.Response(status=404))
    assert (result, request.path) == (None, "/api/v1/namespaces/team/pods/a")


@pytest.mark.parametrize(
    ("status", "content_type", "body"),
    [(403, "application/json", '{"message": "denied"}'), (503, "text/plain", "denied\n")],
)
def test_api_error_has_only_the_servers_message(status, content_type, body):
    response = web.Response(status=status, content_type=content_type, text=body)
    with pytest.raises(ApiError) as raised:
        call_api(lambda client: client.get("Pod", "team", "a"), response)
    assert (raised.value.status, str(raised.value)) == (status, "denied")
