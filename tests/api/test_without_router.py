"""Without --behind-router, a server does not serve the router protocol."""

import openai
import pytest

from tests.support.servers import run_router


def test_router_reports_misconfigured_backends(server, small_server):
    assert server.http.post("/routed/v1/completions", json={}).status_code == 404
    for backend, expected_message in (server, "--behind-router"), (small_server, "API key"):
        with (
            run_router("--backend", backend.url) as router,
            pytest.raises(openai.APIError, match=expected_message),
        ):
            router.client.completions.create(model="smol", prompt="Hello")
