"""GPU properties, and the attention tile sizes for each GPU."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from pagetide_kernels.ops.attention import AttentionShape

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class DeviceInfo(NamedTuple):
    capability: int  # 90 is sm_90
    num_sms: int

    @classmethod
    def from_device(cls, device: torch.device) -> "DeviceInfo":
        if device.type != "cuda":
            # The interpreter uses an H100's tiles, and runs programs sequentially.
            return cls(capability=90, num_sms=4)
        properties = torch.cuda.get_device_properties(device)
        return cls(10 * properties.major + properties.minor, properties.multi_processor_count)

    @property
    def has_large_shared_memory(self) -> bool:
        """At least 163 KiB for a program, where other GPUs have 99."""
        return self.capability in (80, 90, 100, 103)

    @property
    def has_fp8(self) -> bool:
        """Whether there are FP8 tensor cores and conversion instructions."""
        return self.capability >= 89

    @property
    def e4m3_dtype(self) -> torch.dtype:
        """The dtype in which a kernel can take e4m3 values."""
        return torch.float8_e4m3fn if self.has_fp8 else torch.uint8


class MatmulTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    num_warps: int
    num_stages: int


class AttentionTile(NamedTuple):
    """The launch configuration of one attention program. A row is one query head of one token."""

    rows: int
    keys: int
    num_warps: int
    num_stages: int
    num_programs: int  # concurrent programs on the whole GPU
    min_split_keys: int  # a shorter KV split costs more to merge than it saves


def select_attention_tiles(
    device_info: DeviceInfo, dtype: torch.dtype, shape: AttentionShape, block_size: int
) -> tuple[AttentionTile, AttentionTile]:
    """Return a small tile for memory-bound decode, and a large one that saturates the tensor cores."""
    # A tile holds all the query heads that share a KV head.
    rows = max(16, triton.next_power_of_2(shape.num_heads // shape.num_kv_heads))
    # If an SM's shared memory fits two small-tile programs, one's loads hide the other's prologue and
    # epilogue.
    has_large_shared_memory = device_info.has_large_shared_memory
    # Five stages keep two tiles of keys in flight, because loading block ids takes half of the pipeline.
    num_programs = device_info.num_sms * (1 + has_large_shared_memory)
    small = AttentionTile(
        rows, keys=64, num_warps=4, num_stages=5, num_programs=num_programs, min_split_keys=128
    )
    large = AttentionTile(
        128,
        keys=64 if has_large_shared_memory else 32,
        num_warps=8,
        num_stages=5,
        num_programs=device_info.num_sms,
        min_split_keys=512,
    )
    padded_dim = triton.next_power_of_2(shape.head_dim)
    if dtype == torch.float32:
        # Exact float32 products bypass the tensor cores, and hold their operands in registers.
        small = small._replace(keys=32, num_warps=8, num_stages=2)
        large = large._replace(rows=max(32, rows), keys=32, num_stages=2)
        if padded_dim > 128:
            small, large = (
                small._replace(keys=16),
                large._replace(rows=max(8192 // padded_dim, rows), keys=16),
            )
    elif padded_dim > 128:
        # A wider head leaves shared memory for fewer keys, and registers for fewer rows.
        small = small._replace(keys=max(16, 8192 // padded_dim))
        if device_info.capability == 90:
            large = large._replace(rows=32768 // padded_dim, keys=2 * small.keys, num_stages=4)
        else:
            num_stages = 5 if has_large_shared_memory else 3
            large = large._replace(rows=16384 // padded_dim, keys=small.keys, num_stages=num_stages)
        large = large._replace(rows=max(large.rows, rows))
    elif device_info.capability == 90 and 128 % shape.head_dim == 0 and 128 % block_size == 0:
        # This uses every register, leaving none to mask head dimensions or divide by other block sizes.
        large = large._replace(keys=128)
    return small, large
