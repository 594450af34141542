"""The Kubernetes clients against a TLS server whose CA has no keyUsage, as on older EKS and MicroK8s."""

import asyncio
import contextlib
import functools
import logging
import ssl
import subprocess

import aiohttp
import kopf
import pytest
import yaml
from aiohttp import web
from kubernetes.aio.client import ApiClient
from kubernetes.aio.config import incluster_config as async_incluster_config
from kubernetes.aio.config import kube_config as async_kube_config
from kubernetes.config import incluster_config, kube_config
from yarl import URL

from pagetide.config.kubernetes_client import load_configuration
from pagetide.router.discovery import EndpointDiscovery
from pagetide_operator.kube.client import KubeClient
from pagetide_operator.kube.kopf_login import load_connection_info

EMPTY_LIST = {"metadata": {"resourceVersion": "1"}, "items": []}


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    directory = tmp_path_factory.mktemp("certificates")

    def create_certificate(name, options):
        command = (
            "openssl req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 1 "
            f"-subj /CN={name} -keyout {name}.key -out {name}.pem {options}"
        )
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)

    for name in "ca", "other-ca":
        create_certificate(name, "-addext basicConstraints=critical,CA:TRUE")
    for name, hosts in {"server": "IP:127.0.0.1,IP:::1", "other-host": "DNS:other.invalid"}.items():
        create_certificate(name, f"-CA ca.pem -CAkey ca.key -addext subjectAltName={hosts}")
    return directory


@pytest.fixture(params=["in-cluster", "kubeconfig"])
def set_credentials(request, monkeypatch, tmp_path):
    """Point both Kubernetes libraries at files of this test. They read their default paths at import."""

    def set_in_cluster(url, ca_path):
        (tmp_path / "token").write_text("secret")
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", url.host)
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(url.port))
        for module in incluster_config, async_incluster_config:
            monkeypatch.setattr(module, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
            monkeypatch.setattr(module, "SERVICE_CERT_FILENAME", str(ca_path))

    def set_kubeconfig(url, ca_path):
        contents = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [
                {"name": "test", "cluster": {"server": str(url), "certificate-authority": str(ca_path)}}
            ],
            "users": [{"name": "test", "user": {"token": "secret"}}],
        }
        (tmp_path / "kubeconfig").write_text(yaml.safe_dump(contents))

    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    for module in kube_config, async_kube_config:
        monkeypatch.setattr(module, "KUBE_CONFIG_DEFAULT_LOCATION", str(tmp_path / "kubeconfig"))
    return set_in_cluster if request.param == "in-cluster" else set_kubeconfig


@pytest.fixture
def count_requests(certificates, set_credentials):
    """Run `send_request` against a TLS server, and return how many authenticated requests that received."""

    async def run_client(send_request, host="127.0.0.1", ca="ca", certificate="server"):
        tokens = []

        async def handle_request(request):
            tokens.append(request.headers["Authorization"].split()[-1])
            return web.Response() if "watch" in request.query else web.json_response(EMPTY_LIST)

        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(certificates / f"{certificate}.pem", certificates / f"{certificate}.key")
        loop = asyncio.get_running_loop()
        async with await loop.create_server(web.Server(handle_request), host, 0, ssl=context) as server:
            url = URL.build(scheme="https", host=host, port=server.sockets[0].getsockname()[1])
            set_credentials(url, certificates / f"{ca}.pem")
            await send_request()
        return tokens.count("secret")

    return lambda *args, **kwargs: asyncio.run(run_client(*args, **kwargs))


async def send_operator_request():
    async with contextlib.aclosing(KubeClient(await load_configuration())) as kube:
        await kube.get("Pod", "team", "chat")


async def send_kopf_request(login=load_connection_info):
    info = login(logger=logging.getLogger(), settings=kopf.OperatorSettings())
    async with aiohttp.ClientSession(headers=info.as_http_headers(), raise_for_status=True) as session:
        await session.get(info.server, ssl=info.as_ssl_context())


async def send_router_request():
    discovery = await EndpointDiscovery.from_environment("chat", "team")
    async with ApiClient(discovery._configuration) as client:  # `watch_endpoints` would only log errors
        await discovery._list_and_watch(client, lambda urls: None)


CLIENTS = [send_operator_request, send_kopf_request, send_router_request]


def test_strict_verification_rejects_the_test_ca(count_requests):
    with pytest.raises(aiohttp.ClientConnectorCertificateError, match="key usage"):
        count_requests(functools.partial(send_kopf_request, kopf.login_via_client))


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
@pytest.mark.parametrize("send_request", CLIENTS)
def test_client_accepts_a_ca_without_key_usage(count_requests, send_request, host):
    assert count_requests(send_request, host=host) > 0


@pytest.mark.parametrize(
    "options, message",
    [({"ca": "other-ca"}, "unable to get local issuer"), ({"certificate": "other-host"}, "mismatch")],
)
@pytest.mark.parametrize("send_request", CLIENTS)
def test_client_rejects_a_wrong_ca_or_host_name(count_requests, send_request, options, message):
    with pytest.raises(aiohttp.ClientConnectorCertificateError, match=message):
        count_requests(send_request, **options)
