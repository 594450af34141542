"""A step's token ids, positions, block tables and state indices, in device buffers at fixed addresses."""

import numpy as np
import torch

from pagetide.protocol.engine import EngineInfo
from pagetide.protocol.executor import LIVE_STATE_INDEX, BlockTableUpdate, ScheduledSequence
from pagetide.protocol.kv_cache import KVCacheLayout
from pagetide.worker.copies import DeviceBuffer, copy_to_device
from pagetide_kernels import Batch, StateBatch
from pagetide_kernels.ops.delta_net import NO_STATE

_PADDING = [[0], [0], [-1]]  # the token id, position and table row of a padding token
_NO_STATE_ACCESS = [[NO_STATE], [0], [NO_STATE]]  # the fields of `StateBatch`


class InputBatch:
    def __init__(self, info: EngineInfo, layout: KVCacheLayout, device: torch.device) -> None:
        self._device = device
        self._tokens = DeviceBuffer((3, info.max_num_batched_tokens), device)
        self._tokens.host[:] = _PADDING
        self._tokens.copy_to_device()
        self.token_ids, positions, table_rows = self._tokens.tensor
        specs = layout.group_specs
        num_columns = max(spec.count_max_columns(info.max_model_len, layout.block_bytes) for spec in specs)
        tables_shape = (len(specs), info.max_num_seqs, num_columns)
        self._block_tables = torch.zeros(tables_shape, dtype=torch.int32, device=device)
        self.batches_by_group = [
            Batch(self.token_ids, positions, table_rows, table) for table in self._block_tables
        ]
        self._has_states = layout.num_state_blocks > 0
        self._states = DeviceBuffer((3, info.max_num_batched_tokens), device)
        self._set_states([])
        self.state_batch = StateBatch(*self._states.tensor)
        self.num_tokens = 0
        # On the host: the rows up to the last whose hidden state is read, and at least 1.
        self._num_output_rows = np.ones(1, np.int64)
        self.num_output_rows = torch.from_numpy(self._num_output_rows)

    def set_tokens(self, sequences: list[ScheduledSequence]) -> dict[int, int]:
        """Returns the batch index of each token that is only on the device as yet, by sequence id."""
        token_ids: list[int] = []
        positions: list[int] = []
        table_rows: list[int] = []
        pending_indices, num_output_rows = {}, 1
        for scheduled in sequences:
            token_ids += scheduled.token_ids
            positions += range(scheduled.start, scheduled.end)
            table_rows += [scheduled.table_row] * (scheduled.end - scheduled.start)
            if len(token_ids) < len(positions):
                pending_indices[scheduled.sequence_id] = len(token_ids)
                token_ids.append(0)
            if scheduled.needs_hidden_states:
                num_output_rows = len(token_ids)
        self.num_tokens, self._num_output_rows[0] = len(token_ids), num_output_rows
        self._tokens.host[:, : self.num_tokens] = np.array([token_ids, positions, table_rows], np.int32)
        self._tokens.host[:, self.num_tokens :] = _PADDING
        self._tokens.copy_to_device()
        if self._has_states:
            self._set_states(sequences)
        return pending_indices

    def update_block_tables(self, updates: list[BlockTableUpdate]) -> None:
        _, num_rows, num_columns = self._block_tables.shape
        indices: list[int] = []
        block_ids: list[int] = []
        for update in updates:
            start = (update.group_index * num_rows + update.table_row) * num_columns + update.first_column
            indices += range(start, start + len(update.block_ids))
            block_ids += update.block_ids
        device_indices, device_block_ids = copy_to_device([indices, block_ids], np.int32, self._device)
        self._block_tables.view(-1)[device_indices] = device_block_ids

    def _set_states(self, sequences: list[ScheduledSequence]) -> None:
        self._states.host[:] = _NO_STATE_ACCESS
        load_indices, is_repeated, store_indices = self._states.host
        first = 0
        for scheduled in sequences:
            start, end = scheduled.start, scheduled.end
            if access := scheduled.state_access:
                load_indices[first] = NO_STATE if access.load_index is None else access.load_index
                is_repeated[first] = access.is_repeated
                for position, state_index in access.stores:
                    store_indices[first + position - start - 1] = state_index
            else:
                load_indices[first] = LIVE_STATE_INDEX if start else NO_STATE
                store_indices[first + end - len(scheduled.draft_token_ids) - start - 1] = LIVE_STATE_INDEX
            first += end - start
        self._states.copy_to_device()
