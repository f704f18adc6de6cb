"""Replay a step's allocations through a model of PyTorch's caching allocator.

The allocator takes *segments* from CUDA, cuts tensors out of them, and gives a segment back only
when all of it is free. So a step can run out of memory long before its tensors fill the GPU.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

_MIB = 1 << 20
_SMALL_BYTES = _MIB
"""Tensors up to this size have a pool of their own, and no smaller rest is split off a block."""
_SHARED_BYTES, _SHARED_SEGMENT_BYTES = 10 * _MIB, 20 * _MIB
"""A tensor under the first size gets a new segment of the second, which others may share."""
_SEGMENT_ROUNDING = 2 * _MIB
_STEPS = 3
"""Later steps meet the segments that earlier ones left, and what those keep in them."""


class Allocation(NamedTuple):
    """A tensor's memory, from the operation with the index `first` to that with `last`."""

    bytes: int
    first: int
    last: int | None
    """Indices count on into the next step. With None, it is allocated once and never freed."""
    is_optional: bool = False
    """Whether the operation runs without it if it does not fit."""


def live_bytes(allocations: Sequence[Allocation], count: int) -> list[int]:
    """Return the bytes in use during each operation, without the tensors that are never freed."""
    changes = [0] * (count + 1)
    for size, first, last, _ in allocations:
        if last is not None:
            changes[first] += size
            changes[min(last + 1, count)] -= size
            if last >= count:
                changes[0] += size
                changes[last + 1 - count] -= size
    return list(accumulate(changes[:count]))


class _Block(NamedTuple):
    bytes: int
    address: int


class CachingAllocator:
    """The allocator under its default settings, on one stream. Small tensors are only added up."""

    def __init__(self, capacity: int) -> None:
        self.was_full = False
        """Whether it has had to give segments back. If not, more capacity changes nothing."""
        self._unreserved = capacity
        self._segments: set[_Block] = set()
        self._next_address = 0
        self._cached: list[_Block] = []
        """The free blocks, by size."""
        self._by_start: dict[int, _Block] = {}
        self._by_end: dict[int, _Block] = {}

    def _cache(self, block: _Block) -> None:
        insort(self._cached, block)
        self._by_start[block.address] = self._by_end[block.address + block.bytes] = block

    def _take(self, block: _Block) -> _Block:
        del self._cached[bisect_left(self._cached, block)]
        del self._by_start[block.address], self._by_end[block.address + block.bytes]
        return block

    def _reserve(self, size: int) -> bool:
        if size > self._unreserved:
            self.was_full = True
            for segment in self._segments.intersection(self._cached):
                self._segments.remove(self._take(segment))
                self._unreserved += segment.bytes
        if size > self._unreserved:
            return False
        self._unreserved -= size
        return True

    def allocate(self, size: int) -> _Block | None:
        """Return the smallest free block that is large enough, or a new one, or None."""
        if size <= _SMALL_BYTES:
            return _Block(size, -1) if self._reserve(size) else None
        if (index := bisect_left(self._cached, (size, 0))) < len(self._cached):
            block = self._take(self._cached[index])
        else:
            rounded = -(-size // _SEGMENT_ROUNDING) * _SEGMENT_ROUNDING
            block = _Block(
                _SHARED_SEGMENT_BYTES if size < _SHARED_BYTES else rounded, self._next_address
            )
            if not self._reserve(block.bytes):
                return None
            self._segments.add(block)
            self._next_address += block.bytes + 1  # The gap keeps segments from merging.
        if block.bytes - size <= _SMALL_BYTES:
            return block
        self._cache(_Block(block.bytes - size, block.address + size))
        return _Block(size, block.address)

    def free(self, block: _Block) -> None:
        size, address = block
        if size <= _SMALL_BYTES:
            self._unreserved += size
            return
        if after := self._by_start.get(address + size):
            size += self._take(after).bytes
        if before := self._by_end.get(address):
            size, address = size + self._take(before).bytes, before.address
        self._cache(_Block(size, address))


def unmet(
    allocations: Sequence[Allocation], count: int, allocator: CachingAllocator
) -> list[Allocation]:
    """Return the allocations that fail over a few steps. One that is not optional ends the run.

    A step has `count` operations. The allocations of one operation are made in the order given.
    """
    events = []
    for step in range(_STEPS):
        for index, (_, first, last, _) in enumerate(allocations):
            if last is not None or not step:
                events.append((step * count + first, False, step, index))
            if last is not None:
                events.append((step * count + last, True, step, index))
    failed: dict[int, Allocation] = {}
    blocks: dict[tuple[int, int], _Block] = {}
    for _, is_free, step, index in sorted(events):
        if is_free:
            if (step, index) in blocks:
                allocator.free(blocks.pop((step, index)))
        elif index in failed:
            continue  # PyTorch remembers the engine that it fell back to.
        elif block := allocator.allocate(allocations[index].bytes):
            blocks[step, index] = block
        else:
            failed[index] = allocations[index]
            if not allocations[index].is_optional:
                break
    return list(failed.values())
