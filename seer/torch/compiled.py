"""Under `torch.compile`: a call that seer takes becomes an opaque operator.

Any other stays an ordinary convolution, which the compiler is free to rearrange.
"""

from typing import Any

import torch
from torch import Tensor

from seer.torch import native
from seer.torch.calls import modes
from seer.torch.passes import Route

_routes: dict[str, Route] = {}


def enrolled(route: Route) -> str:
    """A name for the operator. It spells the call out, since compiled code is cached by it."""
    name = f"{len(_routes)} {route.call}"
    _routes[name] = route
    return name


def _empty(route: Route, role: int, like: Tensor) -> Tensor:
    return like.new_empty_strided(*route.shapes[role])


def _as_promised(route: Route, role: int, result: Tensor) -> Tensor:
    """The compiler relies on the strides, and PyTorch's own kernels may give others."""
    sizes, strides = route.shapes[role]
    return result.contiguous(memory_format=route.format).as_strided(sizes, strides)


@torch.library.custom_op("seer::convolution", mutates_args=())
def convolution(x: Tensor, w: Tensor, name: str) -> Tensor:
    route = _routes[name]
    if modes() != route.call.modes:
        return _as_promised(route, 2, native.forward(x, w, None, route.call.geometry))
    return _as_promised(route, 2, route.forward(x, w, None))


@torch.library.custom_op("seer::convolution_backward", mutates_args=())
def _gradients(grad: Tensor, x: Tensor, w: Tensor, name: str, wanted: list[bool]) -> list[Tensor]:
    route = _routes[name]
    found = route.gradients(grad, x, w, [*wanted, False])
    return [_as_promised(route, at, item) for at, item in enumerate(found) if item is not None]


@convolution.register_fake
def _(x: Tensor, w: Tensor, name: str) -> Tensor:
    return _empty(_routes[name], 2, x)


@_gradients.register_fake
def _(grad: Tensor, x: Tensor, w: Tensor, name: str, wanted: list[bool]) -> list[Tensor]:
    return [_empty(_routes[name], at, x) for at in range(2) if wanted[at]]


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, str], output: Tensor) -> None:
    x, w, ctx.route_name = inputs
    ctx.save_for_backward(x, w)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:2])
    found = iter(_gradients(grad, *ctx.saved_tensors, ctx.route_name, wanted))
    return *[next(found) if needed else None for needed in wanted], None


convolution.register_autograd(_backward, setup_context=_save)
