"""What a program is made of, and the builder with which a rewrite writes one."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from seer.core.problem import Conv, as_cudnn_runs_it, element_bytes
from seer.cuda.tensors import OPERANDS, conv_tensor_layouts
from seer.rewrites.sizes import VECTOR_BYTES
from seer.rewrites.views import View, coalesced

CUDNN, CUDNN_WITH_BIAS, NATIVE, FFT = "cudnn", "cudnn with bias", "native", "fft"
"""What runs an inner problem: an engine, one that adds the bias, PyTorch's own kernel, or FFTs."""
DIRECT, DIRECT_WITH_BIAS = "direct", "direct with bias"
"""seer's own depthwise kernels, which run on the layer's tensors."""

Pairs = Sequence[tuple[View, View]]
"""Views of an outer and an inner tensor that hold the same values, two by two."""


class Zero(NamedTuple):
    target: View


class Copy(NamedTuple):
    """A copy between views of one size, which can be done in words of `word_bytes`.

    PyTorch's strided copy moves one element in each thread, so wider words make it faster.
    """

    target: View
    source: View
    word_bytes: int


class Convolve(NamedTuple):
    """One call of the inner problem. For cuDNN the tensors are packed, and only offsets count."""

    x: View
    w: View
    y: View


Step = Zero | Copy | Convolve


class Program(NamedTuple):
    """The steps that compute one pass. Buffers 0, 1 and 2 are the layer's `x`, `w` and `y`."""

    name: str
    """The rewrite's name and its setting, as in `merge_groups=4`."""
    problem: Conv
    inner: Conv
    method: str
    steps: tuple[Step, ...]
    temporaries: tuple[int, ...]
    """The number of elements in each further buffer."""
    method_bytes: int
    """What a method other than an engine allocates in each call."""

    @property
    def uses_engine(self) -> bool:
        return self.method in (CUDNN, CUDNN_WITH_BIAS)

    @property
    def is_direct(self) -> bool:
        return self.method in (DIRECT, DIRECT_WITH_BIAS)

    @property
    def adds_bias(self) -> bool:
        return self.method in (CUDNN_WITH_BIAS, DIRECT_WITH_BIAS)

    @property
    def calls(self) -> int:
        """How often the inner problem runs."""
        return sum(isinstance(step, Convolve) for step in self.steps)

    @property
    def workspace_bytes(self) -> int:
        """The memory that it takes beside its result and its engine's workspace."""
        return sum(self.temporaries) * element_bytes(self.problem) + self.method_bytes


def _copy(target: View, source: View, itemsize: int) -> Copy:
    target, source = views = coalesced(target, source)
    if any(view.strides[-1] != 1 for view in views):
        return Copy(target, source, itemsize)
    lengths = [n for view in views for n in (view.offset, view.sizes[-1], *view.strides[:-1])]
    return Copy(target, source, itemsize * math.gcd(VECTOR_BYTES // itemsize, *lengths))


class ProgramBuilder:
    """A program under construction, for `conv`, the problem as cuDNN runs it, and its tensors.

    A rewrite embeds each tensor in one of the inner problem, and then calls `convolve`. An operand
    is copied in before that call, and the result is copied out after it, so that one description
    serves all three passes.
    """

    def __init__(self, problem: Conv, with_bias: bool = False) -> None:
        self.with_bias = with_bias
        """Whether this is the forward pass of a layer with a bias, which the program may add."""
        self._problem, self._itemsize = problem, element_bytes(problem)
        self.conv = as_cudnn_runs_it(problem)
        buffers = (2, 1, 0) if problem.transposed else (0, 1, 2)
        layouts = conv_tensor_layouts(self.conv).values()
        self.x, self.w, self.y = (
            View(buffer, 0, *layout) for buffer, layout in zip(buffers, layouts, strict=True)
        )
        self._steps: list[Step] = []
        self._temporaries: dict[int, int] = {}
        self._start_call()

    def _start_call(self) -> None:
        """Let the next call of the inner problem reuse the temporaries."""
        self._next_buffer = 3
        self._results = {"xwy".index(OPERANDS[self._problem.pass_][2])}
        self._afterwards: list[Step] = []

    def embed(
        self, outer: View, sizes: Sequence[int], layout: str, pairs_in: Callable[[View], Pairs]
    ) -> View:
        """Return a packed tensor that shares some values with `outer`, and is otherwise zero.

        `pairs_in` gets that tensor, and says which. Nothing is copied if `outer` has its form.
        """
        inner = View.packed(self._next_buffer, sizes, layout)
        pairs = [pair for pair in pairs_in(inner) if pair[0].elements]
        shared = sum(part.elements for part, _ in pairs)
        is_result = outer.buffer in self._results
        if len(pairs) == 1 and shared == inner.elements == outer.elements:
            there, here = coalesced(*pairs[0])
            if there.strides == here.strides and not there.offset * self._itemsize % VECTOR_BYTES:
                return inner._replace(buffer=there.buffer, offset=there.offset)
        self._next_buffer += 1
        self._temporaries[inner.buffer] = max(
            inner.elements, self._temporaries.get(inner.buffer, 0)
        )
        target = outer if is_result else inner
        steps: list[Step] = [Zero(*coalesced(target))] * (shared < target.elements)
        steps += [_copy(*(pair if is_result else pair[::-1]), self._itemsize) for pair in pairs]
        if is_result:
            self._results.add(inner.buffer)
            self._afterwards[:0] = steps
        else:
            self._steps += steps
        return inner

    def padded(
        self, outer: View, sizes: Sequence[int], layout: str, before: Sequence[int] = ()
    ) -> View:
        """Return a tensor padded or cut to `sizes`, with `before` zeros on its last axes.

        A negative number of zeros cuts the start off.
        """

        def pairs_in(inner: View) -> Pairs:
            part = outer
            for axis, zeros in enumerate([0] * (len(sizes) - len(before)) + list(before)):
                start = max(0, zeros)
                size = max(0, min(sizes[axis], zeros + outer.sizes[axis]) - start)
                part, inner = (
                    part.narrow(axis, start - zeros, size),
                    inner.narrow(axis, start, size),
                )
            return [(part, inner)]

        return self.embed(outer, sizes, layout, pairs_in)

    def convolve(
        self, inner: Conv, x: View, w: View, y: View, method: str = CUDNN, method_bytes: int = 0
    ) -> None:
        """Add a call. All calls of one program have the same inner problem and method."""
        self._inner, self._method, self._method_bytes = inner, method, method_bytes
        self._steps += [Convolve(x, w, y), *self._afterwards]
        self._start_call()

    def program(self, name: str) -> Program:
        steps, temporaries = tuple(self._steps), tuple(self._temporaries.values())
        return Program(
            name, self._problem, self._inner, self._method, steps, temporaries, self._method_bytes
        )


class Rewrite(NamedTuple):
    """The interface of a rewrite."""

    name: str
    summary: str
    """What it does, as advice to a user."""
    settings: Callable[[Conv], Iterable[Any]]
    """Returns the settings with which it applies to a problem, or `[None]` if it has none."""
    write: Callable[[ProgramBuilder, Any], None]
