"""The CPU kernels do not check bounds, so their ops reject the shapes that would overflow a buffer."""

import pytest
import torch

from pagetide_kernels import AttentionShape, DeltaNetShape
from tests.kernels.test_delta_net import Chunk, DeltaNetCase
from tests.kernels.test_quantized import FORMATS, apply_linear, create_matrix

pytestmark = pytest.mark.parametrize("kernels", ["cpu-bfloat16"], indirect=True)


@pytest.mark.parametrize("shape", [(1, 1, 528), (1, 1, 72), (71, 1, 64)])
def test_attention_rejects_unsupported_shape(kernels, shape):
    with pytest.raises(ValueError, match=f"num_heads={shape[0]}, num_kv_heads=1, head_dim={shape[2]}"):
        kernels.attention.get_bytes_per_token(AttentionShape(*shape))


def test_elementwise_op_rejects_partial_vector(kernels):
    with pytest.raises(ValueError, match="multiple of 16, got 24"):
        kernels.elementwise.add_and_scale(torch.ones(1, 24), None, 1, torch.float32)


def test_delta_net_rejects_long_convolution(kernels):
    with pytest.raises(ValueError, match="conv_size=17"):
        DeltaNetCase(DeltaNetShape(1, 1, 16, 16, 17)).assert_matches_reference(kernels, [[Chunk(0, 1)]])


def test_quantized_linear_rejects_partial_vector(kernels):
    with pytest.raises(ValueError, match="multiples of 16, got 40 and 32"):
        kernels.quantized_linear.pack_weight(create_matrix(FORMATS["w4a16"], 8, 40))


def test_quantized_linear_rejects_narrow_input(kernels):
    with pytest.raises(ValueError, match="reads 64 input features, got 48"):
        apply_linear(kernels, torch.ones(1, 48), create_matrix(FORMATS["gptq"], 8, 64))
