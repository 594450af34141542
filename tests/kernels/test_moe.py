"""Routing and the experts' MLPs."""

import pytest
import torch

from pagetide_kernels import GELU_TANH, SILU, ExpertWeights, RouterConfig, RouterWeights
from pagetide_kernels.ops.moe import Routing
from tests.kernels.compare import (
    ACTIVATIONS,
    assert_rows_close,
    cast_to_linear_output,
    copy_to_device,
    create_reference,
    ignore_nan_warnings,
    requires_gpu,
)

GROUPED = RouterConfig(3, "sigmoid", num_groups=4, top_k_groups=2)


def create_exact_values(*size):
    """Return values whose products have an exact sum in any order, so that ties are the same everywhere."""
    return torch.randint(-4, 5, size) / 8


def route_tokens(kernels, x, weights, config, num_padding_rows=0):
    """Return the routing on the host, in ascending order of expert id."""
    table_rows = torch.tensor([0] * (len(x) - num_padding_rows) + [-1] * num_padding_rows).int()
    expert_ids, expert_weights = kernels.moe.route_tokens(
        x.to(kernels.device, kernels.dtype),
        kernels.moe.pack_router(weights, config),
        table_rows.to(kernels.device),
    )
    expert_ids, order = expert_ids.cpu().sort(1)
    return Routing(expert_ids, expert_weights.cpu().gather(1, order))


def create_experts(num_experts, hidden_size, intermediate_size, has_bias=False):
    """The matrices are strided views, as they are in checkpoints that fuse and transpose them."""
    experts = []
    for _ in range(num_experts):
        gate_up = torch.randn(hidden_size, 2 * intermediate_size).T / hidden_size**0.5
        down = torch.randn(intermediate_size, hidden_size).T / intermediate_size**0.5
        biases = [*torch.randn(2, intermediate_size), torch.randn(hidden_size)] if has_bias else []
        experts.append(ExpertWeights(gate_up[::2], gate_up[1::2], down.bfloat16(), *biases))
    return experts


def create_routing(num_tokens, num_experts, top_k):
    """Low expert ids are selected much more often than high ones."""
    expert_ids = torch.multinomial(1 / torch.arange(1, num_experts + 1).repeat(num_tokens, 1), top_k)
    return Routing(expert_ids.int(), 0.1 + torch.rand(num_tokens, top_k))


def apply_experts(kernels, x, routing, experts, activation=SILU):
    packed = kernels.moe.pack_experts(iter(experts), len(experts))
    x, routing = x.to(kernels.device, kernels.dtype), copy_to_device(kernels, routing)
    return kernels.moe.apply_experts(x, routing, packed, activation).cpu()


def assert_experts_match_reference(kernels, *args):
    actual, expected = (apply_experts(backend, *args) for backend in (kernels, create_reference(kernels)))
    assert actual.dtype == cast_to_linear_output(kernels, expected).dtype
    assert_rows_close(actual, expected, kernels.dtype)


@pytest.mark.parametrize(
    ("num_experts", "config", "vector_names"),
    [
        (6, RouterConfig(2), []),
        (40, RouterConfig(8, renormalize=False), ["bias"]),
        (4, RouterConfig(4), ["expert_scales"]),
        (20, RouterConfig(1, "sigmoid", renormalize=False), ["selection_bias"]),
        (12, GROUPED, ["selection_bias", "expert_scales"]),
        (160, RouterConfig(6, "sigmoid", num_groups=8, top_k_groups=3), ["selection_bias"]),
        (512, RouterConfig(10), []),
    ],
)
def test_routing_matches_reference(kernels, num_experts, config, vector_names):
    vectors = {name: torch.randn(num_experts) / 4 for name in vector_names}
    x, weights = create_exact_values(19, 96), RouterWeights(create_exact_values(num_experts, 96), **vectors)
    actual, expected = (
        route_tokens(backend, x, weights, config) for backend in (kernels, create_reference(kernels))
    )
    torch.testing.assert_close(actual, expected)


def test_routing_prefers_lowest_index_in_tie(kernels):
    weights = RouterWeights(torch.zeros(24, 32))
    for config in RouterConfig(3), GROUPED:
        assert route_tokens(kernels, torch.ones(1, 32), weights, config).expert_ids.tolist() == [[0, 1, 2]]


def test_routing_excludes_best_expert_outside_top_groups(kernels):
    # All priorities are negative, so an excluded expert must rank below zero.
    selection_bias = torch.tensor([9, 0, 0, 5, 6, 0, 1, 1, 1, 4, 0, 8]) - 20.0
    weights = RouterWeights(torch.zeros(12, 32), selection_bias=selection_bias)
    assert route_tokens(kernels, torch.ones(1, 32), weights, GROUPED).expert_ids.tolist() == [[3, 4, 11]]


@ignore_nan_warnings
@pytest.mark.parametrize("config", [RouterConfig(3), GROUPED])
def test_routing_gives_nan_row_valid_ids(kernels, config):
    x = torch.randn(3, 32)
    x[1, 5] = torch.nan
    routing = route_tokens(kernels, x, RouterWeights(torch.randn(12, 32)), config)
    assert set(routing.expert_ids.flatten().tolist()) <= set(range(12))
    assert routing.weights.isnan().sum(1).tolist() == [0, 3, 0]


@pytest.mark.parametrize(
    ("num_tokens", "num_experts", "top_k", "hidden_size", "intermediate_size"),
    [(1, 6, 3, 96, 48), (7, 20, 2, 80, 16), (150, 3, 2, 32, 48), (5, 2, 1, 272, 144)],
)
def test_experts_match_reference(kernels, num_tokens, num_experts, top_k, hidden_size, intermediate_size):
    x, routing = torch.randn(num_tokens, hidden_size), create_routing(num_tokens, num_experts, top_k)
    experts = create_experts(num_experts, hidden_size, intermediate_size)
    assert_experts_match_reference(kernels, x, routing, experts)


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_experts_apply_biases_and_activation(kernels, activation):
    experts = create_experts(4, 80, 48, has_bias=True)
    assert_experts_match_reference(kernels, torch.randn(9, 80), create_routing(9, 4, 2), experts, activation)


def test_unselected_experts_do_not_affect_result(kernels):
    experts, routing = create_experts(3, 32, 16), create_routing(4, 3, 2)
    nan_expert = ExpertWeights(*(matrix * torch.nan for matrix in experts[0][:3]))
    experts = [each for expert in experts for each in (nan_expert, expert)]
    routing = routing._replace(expert_ids=2 * routing.expert_ids + 1)
    assert_experts_match_reference(kernels, torch.randn(4, 32), routing, experts)


@ignore_nan_warnings
def test_expert_results_are_independent_of_other_tokens(kernels):
    x, routing, experts = torch.randn(12, 32), create_routing(12, 5, 4), create_experts(5, 32, 16)
    expected = apply_experts(kernels, x, routing, experts)
    x[0, 3] = routing.weights[1, 2] = torch.nan
    routing.expert_ids[:6] = 4 - routing.expert_ids[:6]
    actual = apply_experts(kernels, x, routing, experts)
    assert actual[:2].isnan().all()
    # Triton's interpreter multiplies with NumPy, whose rounding depends on a row's index in the matrix.
    is_interpreted = hasattr(kernels, "device_info") and kernels.device.type == "cpu"
    torch.testing.assert_close(actual[6:], expected[6:], **({} if is_interpreted else {"rtol": 0, "atol": 0}))


@ignore_nan_warnings
@pytest.mark.parametrize("num_tokens", [0, 1, 13])
def test_padding_tokens_select_no_expert(triton_kernels, num_tokens):
    kernels, experts = triton_kernels, create_experts(4, 32, 16, has_bias=True)
    x, weights = torch.randn(num_tokens + 3, 32), RouterWeights(torch.randn(4, 32) / 8)
    routing = route_tokens(kernels, x, weights, RouterConfig(2), num_padding_rows=3)
    assert (routing.expert_ids == -1).sum(1).tolist() == [0] * num_tokens + [2] * 3
    actual, expected = (
        apply_experts(backend, x, routing, experts) for backend in (kernels, create_reference(kernels))
    )
    assert_rows_close(actual[:num_tokens], expected[:num_tokens], kernels.dtype)
    assert actual.isfinite().all()


@requires_gpu
@pytest.mark.parametrize("num_tokens", [1, 33, 700])
@pytest.mark.parametrize(
    ("top_k", "hidden_size", "intermediate_size", "has_bias", "activation"),
    [
        pytest.param(8, 2048, 768, False, SILU, id="Qwen3-30B-A3B"),
        pytest.param(8, 2048, 512, False, SILU, id="Qwen3.5"),
        pytest.param(8, 2816, 704, False, GELU_TANH, id="Gemma 4"),
        pytest.param(4, 2880, 2880, True, ACTIVATIONS["clamped"], id="gpt-oss"),
    ],
)
def test_experts_handle_published_shapes(
    triton_kernels, num_tokens, top_k, hidden_size, intermediate_size, has_bias, activation
):
    experts = create_experts(2 * top_k, hidden_size, intermediate_size, has_bias)
    x, routing = torch.randn(num_tokens, hidden_size), create_routing(num_tokens, len(experts), top_k)
    assert_experts_match_reference(triton_kernels, x, routing, experts, activation)
