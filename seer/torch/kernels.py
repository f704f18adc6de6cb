"""The Python functions that PyTorch's dispatcher calls, either itself or through extension.cpp.

The extension skips repeated calls and launches plans in C++, and asks the four `seer::` operators
for the rest. `PythonKernels` does the same work without it, at over 10 us for each call.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from seer.core.torch_private import never_compile
from seer.torch import cuda, dispatch, native
from seer.torch.calls import ConvParameters
from seer.torch.history import UNEXAMINED_REPEATS, Signature
from seer.torch.launcher import launchers_by_address
from seer.torch.passes import ExecutionRoute
from seer.torch.rewriting.launcher import IN_PYTHON, AnyLauncher

_PARAMETERS = (
    "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups"
)
_ASK_IN_FULL = (-1, -1, 0, None)

_in_use: dict[int, Sequence[AnyLauncher | None]] = {}
"""By thread, the launchers of the extension's latest answer, which must stay alive.

A thread that C++ has started keeps no `threading.local` from one call to the next.
"""
_remembered: set[AnyLauncher | None] = set()
"""The launchers that the extension may use without asking."""


def forget(library: ctypes.CDLL) -> None:
    """Have the extension ask about each call again, and let go of the launchers that it knew."""
    global _remembered
    old, _remembered = _remembered, set()
    if library.seer_forget():
        _remembered |= old


def _examined(
    signature_of: Callable[..., Signature],
    arguments: Sequence[Any],
    x: Tensor,
    w: Tensor,
    source: Tensor,
) -> tuple[ExecutionRoute | None, int, int]:
    """Return a call's route, and the `Entry` that the extension keeps for its repeats."""
    try:
        signature = signature_of(*arguments)
        route = dispatch.examine(signature, x, w, source)
        return route, signature.skips, signature.number if signature.countdown else 0
    except Exception as error:
        dispatch.report(error)
    return None, 0, 0


def _forward(source: Tensor, x: Tensor, w: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    arguments = x, w, bias, ConvParameters(*rest[:6]), *rest[6:]
    route, *entry = _examined(dispatch.forward_signature, arguments, x, w, source)
    return route.forward(x, w, bias) if route else None, *entry


def _backward(source: Tensor, grad: Tensor, x: Tensor, w: Tensor, *rest: Any) -> Any:
    arguments = grad, x, w, ConvParameters(*rest[:6]), rest[6:]
    route, *entry = _examined(dispatch.backward_signature, arguments, x, w, source)
    return *(route.gradients(grad, x, w) if route else (None, None)), *entry


def _launches(number: int, w: Tensor, source: Tensor) -> tuple[int, int, int, Tensor | None]:
    """Return the `Answer` for a repeated call: its launch descriptions, and how long they hold.

    The last is the source for the rest of the compiled graph that makes the call, if it gets one.
    """
    try:
        if not (signature := dispatch.history.by_number.get(number)):
            return _ASK_IN_FULL
        is_known, tag, route = dispatch.known_route(signature, w, source)
        if not is_known:
            return _ASK_IN_FULL
        cuda.ensure_context(signature.call.device)
        first, second = launchers = route.launchers() if route else (None, None)
        if any(launcher and launcher.address == IN_PYTHON for launcher in launchers):
            return _ASK_IN_FULL
        _in_use[threading.get_ident()] = launchers
        if repeats := dispatch.repeats_for_source(signature, tag, source):
            _remembered.update(launchers)
        addresses = first.address if first else 0, second.address if second else 0
        return *addresses, repeats, dispatch.graph_source(signature, tag)
    except Exception as error:
        dispatch.report(error)
    return _ASK_IN_FULL


def _enqueue(launcher: int, stream: int, addresses: Sequence[int]) -> bool:
    """Launch a plan that may be replayed as a CUDA graph, and return whether that worked.

    If it did not, the extension asks in full, and the route meets the failure and handles it.
    """
    try:
        launchers_by_address[launcher].enqueue(tuple(addresses), stream)
    except Exception:
        return False
    return True


@functools.cache
def define_operators() -> torch.library.Library:
    """Define the operators that the extension calls. The result must never be freed."""
    operators: dict[str, Callable[..., Any]] = {
        f"forward(Tensor source, Tensor x, Tensor w, Tensor? bias, {_PARAMETERS}, "
        "bool deterministic, bool cudnn_enabled, bool allow_tf32) -> (Tensor?, int, int)": _forward,
        f"backward(Tensor source, Tensor grad, Tensor x, Tensor w, {_PARAMETERS}, bool dgrad, "
        "bool wgrad) -> (Tensor?, Tensor?, int, int)": _backward,
        "launches(int signature, Tensor w, Tensor source) -> (int, int, int, Tensor?)": _launches,
        "enqueue(int launcher, int stream, int[] addresses) -> bool": _enqueue,
    }
    library = torch.library.Library("seer", "FRAGMENT")  # type: ignore[no-untyped-call]
    for schema, function in operators.items():
        never_compile(function.__code__)
        name = library.define(schema)  # type: ignore[no-untyped-call]
        # The extension calls the kernel of this key directly, whatever the tensors are on.
        library.impl(name, function, "CPU")  # type: ignore[no-untyped-call]
    return library


class PythonKernels:
    """The kernels for `aten::_convolution` and `aten::convolution_backward`, in Python alone."""

    def __init__(self, check: Callable[[], None]) -> None:
        """`check` is called at the first call, and then at regular intervals."""
        self.idle_calls = 0
        """How many calls in a row have been left to PyTorch for good."""
        self._check = check
        self._calls = 0
        never_compile(self.forward.__code__)
        never_compile(self.backward.__code__)

    def _route(
        self, signature_of: Callable[..., Signature], arguments: Sequence[Any], x: Tensor, w: Tensor
    ) -> ExecutionRoute | None:
        try:
            self._calls += 1
            if self._calls % (UNEXAMINED_REPEATS + 1) == 1:
                self._check()
            signature = signature_of(*arguments)
            if signature.skips > 0:
                signature.skips -= 1
                self.idle_calls += 1
                return None
            is_known, _, route = dispatch.known_route(signature, w, w)
            route = route if is_known else dispatch.examine(signature, x, w, w)
            self.idle_calls = self.idle_calls + 1 if signature.skips else 0
            return route
        except Exception as error:
            dispatch.report(error)
        return None

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        arguments = x, w, bias, ConvParameters(*rest[:6]), *rest[7:]
        route = self._route(dispatch.forward_signature, arguments, x, w)
        y = route.forward(x, w, bias) if route else None
        return native.forward_kernel()(x, w, bias, *rest) if y is None else y

    def backward(self, grad: Tensor, x: Tensor, w: Tensor, *rest: Any) -> Sequence[Tensor | None]:
        bias_sizes, *parameters, mask = rest
        arguments = grad, x, w, ConvParameters(*parameters), mask
        route = self._route(dispatch.backward_signature, arguments, x, w)
        results = [*(route.gradients(grad, x, w) if route else (None, None)), None]
        missing = [wanted and result is None for wanted, result in zip(mask, results, strict=True)]
        if missing[0] or missing[1] or not (mask[0] or mask[1]):
            others = native.backward_kernel()(grad, x, w, bias_sizes, *parameters, missing)
            return tuple(others[i] if missing[i] else results[i] for i in range(3))
        return *results[:2], grad.sum((0, *range(2, grad.dim()))) if mask[2] else None
