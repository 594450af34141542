import sys

import pytest

from pagetide.config.engine import EngineConfig
from pagetide.config.kv_transfer import KVTransferConfig
from pagetide.config.router import RouterConfig
from pagetide.errors import StartupError
from pagetide.kv_connectors import select_connector

pytestmark = pytest.mark.unit

DECODE_OPTIONS = {"kv_role": "decode", "kv_peer": ("prefill",)}


def test_peer_port_defaults_to_kv_port():
    config = KVTransferConfig(kv_role="decode", kv_peer=("prefill", "10.0.0.7:9", "[::1]:10"), kv_port=8)
    assert config.peers == [("prefill", 8), ("10.0.0.7", 9), ("::1", 10)]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"kv_role": "decode"}, "must be set together"),
        ({"kv_peer": ("prefill",)}, "must be set together"),
        *[
            (DECODE_OPTIONS | {"kv_peer": (peer,)}, "Invalid --kv-peer")
            for peer in ("http://a", "a:b", "", "a..b", "::1")
        ],
        *[
            (DECODE_OPTIONS | {"kv_host": host}, "Invalid --kv-host")
            for host in ("0.0.0.0", "::", "localhost")
        ],
    ],
)
def test_invalid_flags_are_rejected(options, expected_message):
    with pytest.raises(StartupError, match=expected_message):
        KVTransferConfig(**options)


@pytest.mark.parametrize(
    ("engine_options", "behind_router", "expected_message"),
    [
        ({}, False, "--behind-router"),
        ({"enable_prefix_caching": False}, True, "prefix cache"),
        ({"tensor_parallel_size": 2}, True, "--tensor-parallel-size"),
    ],
)
def test_kv_role_rejects_incompatible_flags(engine_options, behind_router, expected_message):
    with pytest.raises(StartupError, match=expected_message):
        KVTransferConfig(**DECODE_OPTIONS).check_compatibility(
            EngineConfig(model="m", **engine_options), behind_router=behind_router
        )


@pytest.mark.parametrize(
    "options",
    [
        {"backend": ("http://a",), "prefill_service": "b"},
        {"service": "a", "namespace": "team", "prefill_backend": ("http://b",)},
        {"backend": ("http://a",), "prefill_backend": ("b",)},
    ],
)
def test_invalid_router_flags_are_rejected(options):
    with pytest.raises(StartupError, match="--prefill-backend"):
        RouterConfig(**options)


@pytest.mark.parametrize(("version", "remedy"), [((3, 14), "nixl extra"), ((3, 15), "use Python 3.14")])
def test_missing_nixl_error_names_the_remedy(monkeypatch, version, remedy):
    monkeypatch.setitem(sys.modules, "nixl", None)
    monkeypatch.setattr(sys, "version_info", version)
    with pytest.raises(StartupError, match=remedy):
        select_connector(KVTransferConfig(**DECODE_OPTIONS))
