"""P/D disaggregation: a decode server (the KV consumer) reads blocks from a prefill server (the producer)."""

import logging
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

from pagetide.config.kv_transfer import KVTransferConfig
from pagetide.errors import StartupError
from pagetide.http.listener import Listener
from pagetide.kv_connectors.nixl.agent import NixlAgent
from pagetide.kv_connectors.nixl.allowlist import PeerAllowlist
from pagetide.kv_connectors.nixl.consumer import KVConsumer
from pagetide.kv_connectors.nixl.producer import KVProducer

if TYPE_CHECKING:
    from pagetide.engine.core import Engine

logger = logging.getLogger(__name__)


def check_installed() -> None:
    if not find_spec("nixl"):
        remedy = "install Pagetide with its nixl extra, on Linux"
        if sys.version_info >= (3, 15):
            remedy = f"it has no build for Python 3.15 or later, so use Python 3.14 and {remedy}"
        raise StartupError(f"--kv-role requires NIXL: {remedy}.")


def start_connector(config: KVTransferConfig, engine: Engine, fingerprint: str) -> KVProducer | KVConsumer:
    blocks, allowlist, listener = engine.block_transfer, PeerAllowlist(config), None
    with allowlist.filter_new_listeners():
        agent = NixlAgent(fingerprint, blocks.layout, blocks.tensors, config.kv_host)
        if config.kv_role == "prefill":
            listener = Listener(config.kv_host, config.kv_port, flags="--kv-host or --kv-port")
            logger.info("KV producer listening at %s", listener.listen().removeprefix("http://"))
    allowlist.start_refreshing()
    if listener:
        return KVProducer(blocks, agent, listener.socket, config.kv_transfer_timeout)
    engine.cost_model.is_decode_server = True
    return KVConsumer(blocks, agent, allowlist, config)
