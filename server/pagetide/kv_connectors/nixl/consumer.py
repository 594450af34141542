"""A decode server's connector. It holds a sequence while its prompt's blocks are read from a KV producer."""

import logging
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import groupby

from pagetide.config.kv_transfer import KVTransferConfig
from pagetide.engine.kv_cache.block_transfer import BlockReservation, BlockTransfer
from pagetide.kv_connectors.base import KVConnector
from pagetide.kv_connectors.nixl.agent import NixlAgent, ReadOperation
from pagetide.kv_connectors.nixl.allowlist import Address, PeerAllowlist
from pagetide.kv_connectors.nixl.protocol import (
    Connection,
    Handshake,
    IncompatiblePeerError,
    TransferError,
    check_deadline,
)
from pagetide.protocol.engine import NewSequence
from pagetide.sockets import format_address

logger = logging.getLogger(__name__)

_MAX_CONCURRENT_TRANSFERS = 8
_HANDSHAKE_TIMEOUT = 1.0  # seconds. A deleted pod's address may drop packets silently.
_READ_POLL_INTERVAL = 0.002
_RETRY_INTERVAL = 0.05


@dataclass(eq=False)
class _Transfer:
    """Loads one prompt, for all of its choices."""

    first_sequence: NewSequence
    sequences: dict[int, NewSequence]  # by id, without the aborted ones
    start_time: float
    deadline: float
    reservation: BlockReservation | None = None
    read: ReadOperation | None = None


class KVConsumer(KVConnector):
    """A sequence's `kv_transfer_params` is the engine id of the producer that computed its prompt."""

    def __init__(
        self, blocks: BlockTransfer, agent: NixlAgent, allowlist: PeerAllowlist, config: KVTransferConfig
    ) -> None:
        super().__init__()
        self._blocks, self._agent, self._allowlist, self._config = blocks, agent, allowlist, config
        self._thread_pool = ThreadPoolExecutor(_MAX_CONCURRENT_TRANSFERS, "kv-consumer")
        self._transfers: dict[int, _Transfer] = {}  # by the id of each held sequence
        self._ready_sequences: list[NewSequence] = []
        self._engine_ids: dict[Address, str] = {}  # last seen at each address; empty if none ever was

    def add_request(self, sequences: list[NewSequence]) -> list[NewSequence]:
        held_sequences = (each for each in sequences if each.kv_transfer_params)
        for _, group in groupby(held_sequences, lambda each: each.prompt_token_ids):
            choices, now = list(group), time.monotonic()
            deadline = now + self._config.kv_transfer_timeout
            transfer = _Transfer(choices[0], {each.id: each for each in choices}, now, deadline)
            self._transfers |= dict.fromkeys(transfer.sequences, transfer)
            self._thread_pool.submit(self._run_transfer, transfer)
        return [each for each in sequences if not each.kv_transfer_params]

    def abort_sequence(self, sequence_id: int) -> None:
        if transfer := self._transfers.pop(sequence_id, None):
            del transfer.sequences[sequence_id]

    def run_between_steps(self) -> list[NewSequence]:
        super().run_between_steps()
        sequences, self._ready_sequences = self._ready_sequences, []
        return sequences

    def _run_transfer(self, transfer: _Transfer) -> None:
        num_loaded_blocks = None
        try:
            self._reserve_blocks(transfer)
            num_loaded_blocks = self._read_blocks(transfer)
        except IncompatiblePeerError as error:
            logger.warning("KV transfer rejected: %s. Falling back to local prefill.", error)
        except (OSError, TransferError) as error:
            logger.warning("KV transfer failed: %s. Falling back to local prefill.", error)
        except Exception:
            logger.exception("KV transfer failed. Falling back to local prefill.")
        self._call_queue.call_on_engine_thread(self._finish_transfer, transfer, num_loaded_blocks)

    def _reserve_blocks(self, transfer: _Transfer) -> None:
        """Retry until the KV cache has capacity, or every sequence is aborted."""
        prompt = self._blocks.hash_prompt(transfer.first_sequence)
        while transfer.sequences:
            check_deadline(transfer.deadline)
            transfer.reservation = self._call_queue.call_on_engine_thread(self._blocks.reserve_blocks, prompt)
            if transfer.reservation:
                return
            time.sleep(_RETRY_INTERVAL)

    def _read_blocks(self, transfer: _Transfer) -> int:
        """Return how many of the reservation's empty blocks were filled."""
        reservation, deadline = transfer.reservation, transfer.deadline
        if not reservation or not reservation.empty_block_ids:
            return 0
        engine_id = transfer.first_sequence.kv_transfer_params
        with self._connect_to_producer(engine_id, deadline) as (connection, remote):
            self._agent.handshake.check_compatibility(remote)
            connection.send_message(reservation.keys)
            if not (remote_block_ids := connection.receive_message(list[int])):
                raise TransferError("the blocks are not in the KV producer's prefix cache")
            local_block_ids = reservation.empty_block_ids[: len(remote_block_ids)]
            transfer.read = self._agent.start_read(remote, remote_block_ids, local_block_ids)
            while not transfer.read.poll_completion():
                time.sleep(min(_READ_POLL_INTERVAL, check_deadline(deadline)))
            connection.send_message(True)
            connection.receive_message(bool)
        return len(local_block_ids)

    @contextmanager
    def _connect_to_producer(self, engine_id: str, deadline: float) -> Iterator[tuple[Connection, Handshake]]:
        """Try the address where `engine_id` was last seen, then new addresses, then the others."""
        addresses = self._allowlist.addresses
        # Copied before each iteration, because other transfers' threads update it.
        known_ids = {
            address: each for address, each in self._engine_ids.copy().items() if address in addresses
        }
        self._engine_ids = known_ids
        self._agent.disconnect_stale_agents(set(known_ids.copy().values()))
        errors = []
        for address in sorted(
            addresses, key=lambda each: (known_ids.get(each) != engine_id, each in known_ids)
        ):
            timeout = min(_HANDSHAKE_TIMEOUT, check_deadline(deadline))
            with ExitStack() as stack:
                try:
                    peer_socket = socket.create_connection(address, timeout, (self._config.kv_host, 0))
                    connection = stack.enter_context(Connection(peer_socket, time.monotonic() + timeout))
                    remote = connection.receive_handshake()
                except (OSError, TransferError) as error:
                    self._engine_ids.setdefault(address, "")
                    errors.append(f"; {format_address(*address)}: {error}")
                    continue
                self._engine_ids[address] = remote.engine_id
                if remote.engine_id == engine_id:
                    connection.deadline = deadline
                    yield connection, remote
                    return
        raise TransferError(f"KV producer not found at {len(addresses)} --kv-peer addresses{''.join(errors)}")

    def _finish_transfer(self, transfer: _Transfer, num_loaded_blocks: int | None) -> None:
        """Runs on the engine's thread. `num_loaded_blocks` is None after a failure."""
        num_tokens, read, reservation = 0, transfer.read, transfer.reservation
        if read and not read.has_ended:
            threading.Thread(target=self._release_after_read, args=[read, reservation], daemon=True).start()
        elif reservation:
            num_tokens = self._blocks.commit_reservation(reservation, num_loaded_blocks or 0)
        stats = self._blocks.stats
        if num_loaded_blocks is None:
            stats.num_failed += 1
        elif num_loaded_blocks:
            stats.num_succeeded += 1
            stats.num_tokens += num_tokens
            stats.num_bytes += num_loaded_blocks * self._agent.block_bytes
            stats.wait_seconds += time.monotonic() - transfer.start_time
        for sequence in transfer.sequences.values():
            del self._transfers[sequence.id]
            self._ready_sequences.append(replace(sequence, num_external_tokens=num_tokens))

    def _release_after_read(self, read: ReadOperation, reservation: BlockReservation) -> None:
        """A stalled producer may still send, so the blocks stay reserved until the read has ended."""
        with suppress(TransferError):
            while not read.poll_completion():
                time.sleep(_RETRY_INTERVAL)
        self._call_queue.call_on_engine_thread(self._blocks.commit_reservation, reservation, 0)
