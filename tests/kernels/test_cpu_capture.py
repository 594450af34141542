"""The CPU backend records torch operations, and runs eagerly when it cannot."""

import pytest
import torch
from torch.nn import functional

from pagetide_kernels import SILU, ExpertWeights
from pagetide_kernels.cpu.program import Program
from pagetide_kernels.ops.moe import Routing

pytestmark = pytest.mark.parametrize("kernels", ["cpu-float32"], indirect=True)

WIDTH, MAX_ROWS = 32, 8
RECORDABLE_OPS = {
    "in-place": lambda x: x.mul_(3),
    "strided in-place": lambda x: (x[:, 3::2].neg_(), x)[1],
    "composite": lambda x: functional.layer_norm(functional.gelu(x), [WIDTH]),
    "several outputs": lambda x: x.scatter(1, *x.topk(2)[::-1]) + x.max(1, keepdim=True).values,
    "copying views": lambda x: x.bfloat16().float().view(-1, 4, 8).transpose(1, 2).reshape(-1, WIDTH),
    "factory": lambda x: torch.zeros(len(x), WIDTH).add_(x),
    "constant": lambda x: x * torch.tensor([2.0]).add_(1),
}
UNRECORDABLE_OPS = {
    "item": lambda x: x + x[0, 0].item(),
    "tolist": lambda x: x + x.abs().tolist()[0][0],
    "data-dependent shape": lambda x: x + x[x > 0][0],
    "in-place reshape": lambda x: (x + 1).unsqueeze_(0)[0],
}


class Model:
    """Applies `torch_op` between kernels, and counts the calls of its Python forward pass."""

    def __init__(self, kernels, torch_op, max_rows=MAX_ROWS):
        self.linear, self.torch_op, self.num_calls = kernels.linear, torch_op, 0
        self.weight = self.linear.pack_weight(torch.randn(WIDTH, WIDTH) / 4)
        self.x = torch.zeros(max_rows, WIDTH)

    def forward(self, rows):
        self.num_calls += 1
        x = self.x[:rows]
        for _ in range(3):
            x = self.torch_op(self.linear.apply_linear(x, self.weight))
        return x

    def count_replay_calls(self, replay, rows):
        """Check `replay` against an eager call on new inputs, and return how often it called `forward`."""
        self.x.normal_()
        expected, self.num_calls = self.forward(rows).clone(), 0
        torch.testing.assert_close(replay(rows), expected)
        return self.num_calls


@pytest.mark.parametrize("inference_mode", [False, True])
@pytest.mark.parametrize("torch_op", RECORDABLE_OPS.values(), ids=RECORDABLE_OPS)
def test_capture_records_torch_ops_once_per_padded_size(kernels, torch_op, inference_mode):
    model = Model(kernels, torch_op)
    with torch.inference_mode(inference_mode):
        replay = kernels.capture.capture_forward(model.forward, MAX_ROWS)
    assert [model.count_replay_calls(replay, rows) for rows in (5, 3, 8, 4, 1, 1)] == [0, 1, 0, 0, 1, 0]


def test_capture_records_kernels_once_for_all_sizes(kernels):
    model = Model(kernels, lambda x: x.view(-1, 2, 16).flatten(1))
    replay = kernels.capture.capture_forward(model.forward, MAX_ROWS)
    assert [model.count_replay_calls(replay, rows) for rows in (1, 3, 8)] == [0, 0, 0]


def test_capture_runs_eagerly_above_largest_padded_size(kernels):
    model = Model(kernels, torch.tanh, max_rows=600)
    replay = kernels.capture.capture_forward(model.forward, 600)
    assert [model.count_replay_calls(replay, rows) for rows in (512, 513, 513)] == [0, 1, 1]


@pytest.mark.parametrize("torch_op", UNRECORDABLE_OPS.values(), ids=UNRECORDABLE_OPS)
def test_capture_falls_back_to_eager_for_unrecordable_ops(kernels, torch_op, caplog):
    model = Model(kernels, torch_op)
    replay = kernels.capture.capture_forward(model.forward, MAX_ROWS)
    assert [model.count_replay_calls(replay, rows) for rows in (8, 8, 3)] == [1, 1, 1]
    assert caplog.text.count("cannot be recorded") == 1


def test_capture_falls_back_to_eager_for_kernel_with_different_row_count(kernels):
    weight = torch.rand(16)
    model = Model(
        kernels, lambda x: kernels.norm.apply_rms_norm(x.view(-1, 16), None, weight, 0.1).view(x.shape)
    )
    replay = kernels.capture.capture_forward(model.forward, MAX_ROWS)
    assert model.count_replay_calls(replay, 3) == 1


def test_recording_does_not_apply_side_effects(kernels):
    state = torch.zeros(MAX_ROWS)

    def run(rows):
        kernels.capture.apply_in_place(state[:rows].add_(1), lambda x: x.mul_(10))
        return state[:rows]

    assert kernels.capture.capture_forward(run, MAX_ROWS)(2).tolist() == [10, 10]


def test_recording_never_reuses_buffer_of_computed_row_count(kernels, monkeypatch):
    experts = kernels.moe.pack_experts([ExpertWeights(*torch.randn(3, WIDTH, WIDTH))], 1)
    x, routing = torch.randn(1, WIDTH), Routing(torch.zeros(1, 1).int(), torch.ones(1, 1))
    addresses, record_kernel = set(), Program.record_kernel

    def record_row_count_address(*args):
        addresses.add(args[-1].data_ptr())
        record_kernel(*args)

    def run(_):
        return [kernels.moe.apply_experts(x, routing, experts, SILU) for _ in range(3)][-1]

    monkeypatch.setattr(Program, "record_kernel", record_row_count_address)
    kernels.capture.capture_forward(run, 1)
    assert len(addresses) == 1 + 3  # the batch's row count, and each layer's work item count


def test_recorded_torch_ops_reuse_buffers_across_layers(kernels):
    addresses = set()

    def run(rows):
        hidden = torch.ones(rows, WIDTH)
        for _ in range(20):
            hidden = hidden + 1
            addresses.add(hidden.data_ptr())
        return hidden

    assert kernels.capture.capture_forward(run, MAX_ROWS)(MAX_ROWS).unique().tolist() == [21]
    assert len(addresses) == 2
