"""Wraps the NIXL library, which reads another server's KV blocks directly into this server's memory."""

import os
import socket
import threading
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np
import psutil

from pagetide.errors import StartupError
from pagetide.kv_connectors.nixl.protocol import Handshake, MemoryRegion, TransferError

if TYPE_CHECKING:
    from torch import Tensor

# NIXL's progress thread sleeps this long unless traffic wakes it. By default it busy-waits.
_PROGRESS_THREAD_DELAY_MICROSECONDS = 1_000_000


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's exceptions have no other base class.
        raise TransferError(str(error)) from None


class ReadOperation:
    """NIXL cannot reliably cancel a read, so it may write to its blocks until `has_ended`."""

    def __init__(self, agent: Any, handle: Any) -> None:
        self.has_ended = False
        self._agent, self._handle = agent, handle
        agent.transfer(handle)

    def poll_completion(self) -> bool:
        """Return whether the read has succeeded. Raises TransferError if it has failed."""
        self.has_ended = True
        with _translate_errors():
            state = self._agent.check_xfer_state(self._handle)
        if state == "ERR":
            raise TransferError("the NIXL read ended in state ERR")
        self.has_ended = state == "DONE"
        return self.has_ended


class NixlAgent:
    """Thread-safe."""

    def __init__(self, fingerprint: str, kv_layout: str, tensors: list[Tensor], host: str) -> None:
        """Each of `tensors` has one row for each block."""
        os.environ.setdefault("UCX_NET_DEVICES", _find_interface(host))
        os.environ.setdefault("UCX_TCP_AF_PRIO", "inet6" if ":" in host else "inet")
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        import nixl

        self._lock = threading.Lock()
        self._reads: defaultdict[str, WeakSet[ReadOperation]] = defaultdict(WeakSet)  # by remote engine id
        self._memory_type = "VRAM" if tensors[0].is_cuda else "DRAM"
        engine_id = uuid.uuid4().hex
        try:
            config = nixl.nixl_agent_config(
                prog_thread_delay_us=_PROGRESS_THREAD_DELAY_MICROSECONDS,
                sync_mode=nixl.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT,
            )
            self._agent = nixl.nixl_agent(engine_id, config)
            self._agent.register_memory(tensors)
        except Exception as error:
            raise StartupError(f"NIXL failed to start ({error}): check the UCX_ variables.") from None
        regions = [
            MemoryRegion(each.data_ptr(), each[0].nbytes, max(0, each.get_device())) for each in tensors
        ]
        self.block_bytes = sum(region.block_bytes for region in regions)
        self.handshake = Handshake(
            engine_id, fingerprint, kv_layout, self._agent.get_agent_metadata(), regions
        )

    def start_read(
        self, remote: Handshake, remote_block_ids: list[int], local_block_ids: list[int]
    ) -> ReadOperation:
        with self._lock, _translate_errors():
            if not self._agent.check_remote_metadata(remote.engine_id):
                self._agent.add_remote_agent(remote.agent_metadata)
            destination = self._create_descriptors(self.handshake.regions, local_block_ids)
            source = self._create_descriptors(remote.regions, remote_block_ids)
            handle = self._agent.initialize_xfer("READ", destination, source, remote.engine_id)
            read = ReadOperation(self._agent, handle)
            self._reads[remote.engine_id].add(read)
        return read

    def disconnect_stale_agents(self, live_engine_ids: Collection[str]) -> None:
        """A remote agent stays connected while it has a read in flight."""
        with self._lock, suppress(TransferError), _translate_errors():
            for engine_id, reads in list(self._reads.items()):
                if not reads and engine_id not in live_engine_ids:
                    del self._reads[engine_id]
                    self._agent.remove_remote_agent(engine_id)

    def _create_descriptors(self, regions: list[MemoryRegion], block_ids: list[int]) -> Any:
        # [region, block, (address, size, device index)]
        descriptors = np.array(regions, np.uint64)[:, None].repeat(len(block_ids), axis=1)
        descriptors[..., 0] += np.array(block_ids, np.uint64) * descriptors[..., 1]
        return self._agent.get_xfer_descs(descriptors.reshape(-1, 3), self._memory_type)


def _find_interface(host: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        ip_addresses = (
            each.address for each in addresses if each.family in (socket.AF_INET, socket.AF_INET6)
        )
        if ip_address(host) in map(ip_address, ip_addresses):  # An IPv6 address has many text forms.
            return name
    raise StartupError(f"No network interface has the address {host}: choose another --kv-host.")
