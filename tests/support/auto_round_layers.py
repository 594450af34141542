"""Writes `auto_round_layers.safetensors`: layers that auto-round packed, and their weights as it reads them.

auto-round is not a dependency, because it requires `datasets` and `accelerate`. Its packers need neither:

    pip download --no-deps auto-round==0.17.0
    python -m tests.support.auto_round_layers auto_round-0.17.0-py3-none-any.whl
"""

import sys
from pathlib import Path
from types import ModuleType

import torch
from safetensors.torch import save_file

PATH = Path(__file__).with_suffix(".safetensors")
NUM_OUTPUTS, NUM_INPUTS, GROUP_SIZE = 32, 64, 32


def write_layers(wheel):
    sys.path.insert(0, wheel)
    for name in "", ".utils", ".export", ".export.formats", ".export.formats.awq":  # skip their `__init__`
        package = sys.modules[f"auto_round{name}"] = ModuleType(f"auto_round{name}")
        package.__path__ = [f"{wheel}/auto_round{name.replace('.', '/')}"]
    sys.modules["auto_round.utils"].get_packing_device = lambda _: "cpu"
    from auto_round.export.formats.awq.utils import WQLinear_GEMM, dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    torch.manual_seed(0)
    linear = torch.nn.Linear(NUM_INPUTS, NUM_OUTPUTS, bias=False).requires_grad_(False)
    groups_shape, tensors = (NUM_OUTPUTS, NUM_INPUTS // GROUP_SIZE), {}
    for name, bits, module, is_reordered in (
        ("awq", 4, None, False),
        ("gptq", 4, qlinear_torch_zp, False),
        ("gptq-8bit", 8, qlinear_torch_zp, False),
        ("gptq-v2", 4, qlinear_torch, False),
        ("gptq-desc-act", 4, qlinear_torch_zp, True),
    ):
        scales = (0.25 + 0.1 * torch.rand(groups_shape)) / 2**bits
        zero_points = torch.randint(1, 2**bits, groups_shape)
        if module is None:
            layer = WQLinear_GEMM.from_linear(linear, bits, GROUP_SIZE, scales=scales.T, zeros=zero_points.T)
            weight = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), bits, GROUP_SIZE)
        else:
            layer = module.QuantLinear(bits, GROUP_SIZE, NUM_INPUTS, NUM_OUTPUTS, bias=False, g_idx=True)
            layer.pack(linear, scales, zero_points)
            if is_reordered:  # it reads any `g_idx`, but writes only adjacent groups
                layer.g_idx = layer.g_idx[torch.randperm(NUM_INPUTS)]
            layer.scales = layer.scales.float()
            weight = layer._dequantize()
            layer.scales = layer.scales.half()
        tensors |= {f"{name}.{suffix}": each for suffix, each in layer.state_dict().items()}
        tensors[f"{name}.expected"] = weight.T
    save_file({name: each.contiguous() for name, each in tensors.items()}, PATH)


if __name__ == "__main__":
    write_layers(sys.argv[1])
