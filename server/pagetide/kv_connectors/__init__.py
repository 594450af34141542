"""KV connectors move blocks between the prefix cache and another store. base.py has the interface."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from pagetide.config.kv_transfer import KVTransferConfig
from pagetide.kv_connectors.base import KVConnector

if TYPE_CHECKING:
    from pagetide.engine.core import Engine


def select_connector(config: KVTransferConfig) -> Callable[[Engine, str], KVConnector]:
    """Return a function that starts the connector, given the engine and the model's fingerprint.

    This runs before the model loads, so that a missing dependency fails early.
    """
    if config.kv_role:
        from pagetide.kv_connectors import nixl

        nixl.check_installed()
        return partial(nixl.start_connector, config)
    return lambda engine, fingerprint: KVConnector()
