"""Run a program's steps on PyTorch's current stream."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from seer.core.problem import Conv
from seer.cuda.tensors import OPERANDS
from seer.rewrites.programs import FFT, Copy, Program, Zero
from seer.rewrites.views import View
from seer.torch import cuda, native
from seer.torch.calls import parameters_of
from seer.torch.rewriting import fft

Engine = Callable[[Tensor, Tensor, Tensor], None]
"""Runs the inner problem on tensors that start where its `x`, `w` and `y` do."""

_WORDS = {4: torch.int32, 8: torch.int64, 16: torch.complex128}


def _native_depthwise(conv: Conv, x: Tensor, w: Tensor, y: Tensor) -> Tensor:
    if conv.pass_ == "fwd":
        return native.forward(x, w, parameters_of(conv), use_cudnn=False).contiguous()
    return native.gradient(conv.pass_, y, x, w, parameters_of(conv)).contiguous()


def run(program: Program, tensors: Sequence[Tensor], engine: Engine | None) -> None:
    """Compute a pass on its packed `x`, `w` and `y`, which must be aligned to 16 bytes."""
    dtype = tensors[0].dtype
    buffers = [*tensors, *(cuda.empty((size,), (1,), dtype) for size in program.temporaries)]

    def tensor(view: View, word_bytes: int = 0) -> Tensor:
        buffer = buffers[view.buffer]
        part = buffer.as_strided(view.sizes, view.strides, buffer.storage_offset() + view.offset)
        return part.view(_WORDS[word_bytes]) if word_bytes > dtype.itemsize else part

    for step in program.steps:
        if isinstance(step, Zero):
            tensor(step.target).zero_()
        elif isinstance(step, Copy):
            tensor(step.target, step.word_bytes).copy_(tensor(step.source, step.word_bytes))
        elif engine:
            engine(*map(tensor, step))
        elif program.method == FFT:
            fft.convolve(program.inner, *map(tensor, step))
        else:
            result = _native_depthwise(program.inner, *map(tensor, step))
            target = getattr(step, OPERANDS[program.inner.pass_][2])
            if target.buffer < len(tensors):
                tensor(target).copy_(result)
            else:
                buffers[target.buffer] = result
