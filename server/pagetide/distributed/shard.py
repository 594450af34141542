"""How tensor parallelism splits one axis of a tensor among ranks. Imports no torch."""

from itertools import accumulate
from typing import NamedTuple, Self

_ALIGNMENT = 16  # what the CPU's vectors and the GPU's tensor cores need


class Shard(NamedTuple):
    """One rank's part of an axis. Zeros pad it to `padded_size`."""

    full_size: int
    indices: range | list[int]  # ascending
    padded_size: int

    @classmethod
    def from_size(cls, size: int) -> Self:
        """An axis that every rank holds in full."""
        return cls(size, range(size), size)

    @classmethod
    def from_split(cls, size: int, index: int, count: int, *, min_padding: int | None = None) -> Self:
        """Part `index` of `count`. With `min_padding`, all parts are padded to one aligned size."""
        indices = range(size * index // count, size * (index + 1) // count)
        if min_padding is None or count == 1:
            return cls(size, indices, len(indices))
        return cls(size, indices, get_padded_shard_size(size, count, min_padding))

    @classmethod
    def concatenate_axes(cls, shards: list[Self]) -> list[Self]:
        """The same parts, as shards of one axis that joins their axes end to end."""
        *offsets, full_size = accumulate((shard.full_size for shard in shards), initial=0)
        return [
            cls(full_size, [offset + index for index in shard.indices], shard.padded_size)
            for offset, shard in zip(offsets, shards, strict=True)
        ]

    def repeat_indices(self, width: int) -> Self:
        """From a contiguous shard of heads, say, to the shard of their `width` channels each."""
        indices = range(self.indices[0] * width, (self.indices[-1] + 1) * width)
        return type(self)(self.full_size * width, indices, len(indices))

    def split_groups(self, widths: list[int]) -> list[Self]:
        """If each index is a group of adjacent fields with these widths, return the shard of each field."""
        if len(widths) == 1:
            return [self.repeat_indices(widths[0])]
        *offsets, stride = accumulate(widths, initial=0)
        fields = (
            [group * stride + offset + index for group in self.indices for index in range(width)]
            for offset, width in zip(offsets, widths, strict=True)
        )
        return [type(self)(self.full_size * stride, indices, len(indices)) for indices in fields]


def get_padded_shard_size(size: int, count: int, min_padding: int = 0) -> int:
    largest_shard = -(-size // count)
    return -(-(largest_shard + min_padding) // _ALIGNMENT) * _ALIGNMENT
