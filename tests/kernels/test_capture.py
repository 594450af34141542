"""A captured function gives the results of an eager one, also when it calls torch."""

import pytest
import torch

from pagetide_kernels import SILU
from tests.kernels.compare import copy_to_device

TORCH_OPS = {
    "none": lambda x: x,
    "in-place": lambda x: x.mul_(3),
    "out-of-place": lambda x: torch.tanh(x) + 1,
}


@pytest.mark.parametrize("torch_op", TORCH_OPS.values(), ids=TORCH_OPS)
def test_capture_runs_torch_ops(kernels, torch_op):
    table = kernels.linear.pack_weight(torch.randn(9, 32))
    matrix = kernels.linear.pack_weight(torch.randn(16, 32))
    norm_weight = torch.ones(32, device=kernels.device)
    token_ids = torch.zeros(4, dtype=torch.int32, device=kernels.device)

    def compute_output(token_ids):
        hidden = torch_op(kernels.linear.embed_tokens(token_ids, table))
        return kernels.linear.apply_linear(
            kernels.norm.apply_rms_norm(hidden, None, norm_weight, 10.0), matrix
        )

    replay = kernels.capture.capture_forward(lambda rows: compute_output(token_ids[:rows]), len(token_ids))
    call = kernels.capture.capture_call(compute_output)
    for values in [3, 1, 8, 2], [5, 7]:
        token_ids[: len(values)] = torch.tensor(values)
        expected = compute_output(token_ids[: len(values)]).clone()
        torch.testing.assert_close(replay(len(values)), expected)
        torch.testing.assert_close(call(token_ids[: len(values)]), expected)


def test_capture_call_handles_changing_addresses_and_row_counts(kernels):
    gate_up = kernels.linear.pack_gated_weight(*torch.randn(2, 48, 32) / 4)
    down = kernels.linear.pack_weight(torch.randn(40, 48))

    def apply_mlp(x):
        return kernels.linear.apply_linear(kernels.linear.apply_gated_linear(x, gate_up, SILU), down)

    captured = kernels.capture.capture_call(apply_mlp)
    for x in copy_to_device(kernels, torch.randn(20, 32).to(kernels.dtype)).split([2, 2, 9, 1, 6]):
        assert torch.equal(captured(x), apply_mlp(x))
