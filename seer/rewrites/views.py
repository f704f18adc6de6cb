"""Strided views of a program's buffers, which follow those of PyTorch's tensors."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from seer.cuda.tensors import packed_strides

Sizes = tuple[int, ...]


class View(NamedTuple):
    """Some elements of a buffer. The offset and the strides count elements."""

    buffer: int
    offset: int
    sizes: Sizes
    strides: Sizes

    @classmethod
    def packed(cls, buffer: int, sizes: Sequence[int], layout: str) -> "View":
        return cls(buffer, 0, tuple(sizes), packed_strides(tuple(sizes), layout))

    @property
    def elements(self) -> int:
        return prod(self.sizes)

    def _with_axes(self, axis: int, sizes: Sequence[int], strides: Sequence[int]) -> "View":
        """Return the view with one axis replaced by any number of others."""
        return self._replace(
            sizes=(*self.sizes[:axis], *sizes, *self.sizes[axis + 1 :]),
            strides=(*self.strides[:axis], *strides, *self.strides[axis + 1 :]),
        )

    def narrow(self, axis: int, start: int, size: int, step: int = 1) -> "View":
        moved = self._replace(offset=self.offset + start * self.strides[axis])
        return moved._with_axes(axis, [size], [step * self.strides[axis]])

    def select(self, axis: int, index: int) -> "View":
        return self.narrow(axis, index, 1)._with_axes(axis, [], [])

    def unflatten(self, axis: int, sizes: Sequence[int]) -> "View":
        """Split an axis into several. They may cover only its first elements."""
        strides = [self.strides[axis] * prod(sizes[i + 1 :]) for i in range(len(sizes))]
        return self._with_axes(axis, sizes, strides)

    def flatten(self, start: int) -> "View":
        """Join the axes from `start` on, which must follow each other in memory."""
        sizes, strides = (*self.sizes[:start], prod(self.sizes[start:])), self.strides
        return self._replace(sizes=sizes, strides=(*strides[:start], strides[-1]))

    def unfold(self, axis: int, count: int, step: int, size: int, dilation: int) -> "View":
        """Replace an axis by two: that of `count` windows, and that of each one's elements."""
        stride = self.strides[axis]
        return self._with_axes(axis, [count, size], [step * stride, dilation * stride])

    def permute(self, *axes: int) -> "View":
        sizes, strides = ([values[axis] for axis in axes] for values in (self.sizes, self.strides))
        return self._replace(sizes=tuple(sizes), strides=tuple(strides))


def coalesced(*views: View) -> list[View]:
    """Return views of one size with the fewest axes, in the first view's order in memory."""
    first = views[0]
    axes = [axis for axis, size in enumerate(first.sizes) if size > 1]
    sizes: list[int] = []
    strides: list[list[int]] = []
    for axis in sorted(axes, key=first.strides.__getitem__):
        steps = [view.strides[axis] for view in views]
        if sizes and steps == [step * sizes[0] for step in strides[0]]:
            sizes[0] *= first.sizes[axis]
        else:
            sizes.insert(0, first.sizes[axis])
            strides.insert(0, steps)
    return [
        view._replace(sizes=tuple(sizes or [1]), strides=tuple([s[i] for s in strides] or [1]))
        for i, view in enumerate(views)
    ]
