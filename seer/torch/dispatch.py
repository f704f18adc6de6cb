"""Handle a convolution call that has reached Python: find whose it is, and the route it takes.

A weight's *source* is the parameter that autograd shows it to be cast or computed from, or else the
weight itself. The extension remembers a layer's route by it. Autograd shows nothing inside a
compiled graph. But if one selector has all of a graph's layers, equal calls run alike, so an empty
tensor that stands for that selector is the source of them all.

`kernels` catches whatever fails here and passes it to `report`. PyTorch then runs the call.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from seer.core.torch_private import (
    get_cudnn_enabled,
    is_warming_up_a_graph,
    newest_node_number,
    running_node_number,
)
from seer.torch import failures, ownership
from seer.torch.calls import ConvParameters, cudnn_flags, may_have_backward
from seer.torch.history import UNEXAMINED_REPEATS, History, Signature
from seer.torch.operands import describe_call
from seer.torch.ownership import ModuleTag
from seer.torch.passes import ExecutionRoute
from seer.torch.selector import EngineSelector

history = History()
listeners: list[Callable[[], object]] = []
"""These are called when what was said about the repeats of calls may no longer hold."""
_lock = threading.RLock()
_thread = threading.local()
_graph_sources = weakref.WeakKeyDictionary[EngineSelector, Tensor]()
_selectors_by_source = weakref.WeakValueDictionary[int, EngineSelector]()


def start_over(signature: Signature | None = None) -> None:
    """Have the next calls of a signature's shape examined in full, or those of every shape."""
    with _lock:
        if not signature:
            history.start_over()
        elif not signature.shape.start_over():
            return
    _notify()


@contextmanager
def counting_sizes_as(has_recurred: bool) -> Iterator[None]:
    """Have this thread's engines timed at once, or not yet, whatever calls came before.

    `layouts` puts it off until it has chosen, so that only one layout's engines are timed.
    """
    before, _thread.has_recurred = getattr(_thread, "has_recurred", None), has_recurred
    try:
        yield
    finally:
        _thread.has_recurred = before


def _notify() -> None:
    for listener in listeners:
        listener()


def _signature(
    x: Tensor,
    w: Tensor,
    other: Tensor | None,
    parameters: ConvParameters,
    flags: tuple[bool, bool, bool],
    passes: tuple[str, ...],
) -> Signature:
    """Look up a call. `other` is the bias of a forward pass, or the gradient of a backward one."""
    stride, padding, dilation, transposed, output_padding, groups = parameters
    key: Hashable = (
        *(x.shape, x.stride(), x.dtype, x.device, w.shape, w.stride(), w.dtype, w.device),
        other is None or (other.shape, other.stride(), other.dtype, other.device),
        *(tuple(stride), tuple(padding), tuple(dilation), tuple(output_padding)),
        *(transposed, groups, flags, passes, passes == ("fwd",) and may_have_backward(x, w)),
    )
    if signature := history.by_key.get(key):
        return signature
    call = describe_call(x, w, other, parameters, flags, passes)
    with _lock:
        if history.is_full:
            history.drop_signatures()
            _notify()  # The extension holds on to the plans of the dropped signatures.
        signature = history.by_key.get(key) or history.add(key, call)
        start_over(signature)
    return signature


def forward_signature(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    parameters: ConvParameters,
    deterministic: bool,
    cudnn_enabled: bool,
    allow_tf32: bool,
) -> Signature:
    flags = allow_tf32, deterministic, cudnn_enabled
    return _signature(x, w, bias, parameters, flags, ("fwd",))


def backward_signature(
    grad: Tensor, x: Tensor, w: Tensor, parameters: ConvParameters, mask: Sequence[bool]
) -> Signature:
    flags = *cudnn_flags(), get_cudnn_enabled()
    return _signature(x, w, grad, parameters, flags, _backward_passes(*mask[:2]))


def _backward_passes(input_gradient: bool, weight_gradient: bool) -> tuple[str, ...]:
    return ("dgrad",) * input_gradient + ("wgrad",) * weight_gradient


def _tag(signature: Signature, w: Tensor, source: Tensor) -> ModuleTag | None:
    shape, node = signature.shape, running_node_number()
    shape.quiet_calls += 1
    ref = shape.tags_by_source.get(id(source))
    of_node = None
    if node is not None:
        alike = None
        if selector := _selectors_by_source.get(id(source)):
            with _lock:
                alike = signature.caller(selector)
        of_node = ref() if ref else history.tag_of_node(shape, node, w, alike)
    if signature.is_forward:
        tag = ownership.tag_of_caller(w, of_node)
        if signature.call.may_have_backward:
            history.note_forward(shape, w, tag)
            if not tag or ref is not tag.ref:
                shape.tags_by_source.pop(id(source), None)
        return tag
    return ownership.tag_of_caller(w) if node is None else of_node or ownership.tag_of(None)


def known_route(
    signature: Signature, w: Tensor, source: Tensor
) -> tuple[bool, ModuleTag | None, ExecutionRoute | None]:
    """Return whether a repeated call can do without `examine`, and if so its tag and route.

    This runs for every taken call that the extension cannot remember, so each microsecond counts.
    """
    signature.countdown -= 1
    if signature.countdown < 0:
        return False, None, None
    if (tag := _tag(signature, w, source)) is None:
        return True, None, None
    route = tag.routes.get(signature.number)
    return route is not None and route.cacheable, tag, route


def repeats_for_source(signature: Signature, tag: ModuleTag | None, source: Tensor) -> int:
    """Return for how many more calls with this signature and source the route will be the same."""
    shape = signature.shape
    if selector := _selectors_by_source.get(id(source)):
        if not (tag and tag.selector is selector and signature.has_met_all_layers):
            return 0
    elif not signature.is_settled or not ownership.identifies(source, tag):
        return 0
    elif tag and signature.is_forward and signature.call.may_have_backward:
        # Its autograd node will go unnoted, so the backward pass must show the same source.
        if not (source.requires_grad and torch.is_grad_enabled()):
            return 0
        shape.tags_by_source[id(source)] = tag.ref
    if tag and not tag.finalizer:
        tag.finalizer = weakref.finalize(tag, _notify)
        tag.finalizer.atexit = False
    shape.is_remembered = True
    return UNEXAMINED_REPEATS


def graph_source(signature: Signature, tag: ModuleTag | None) -> Tensor | None:
    """Return the source for the rest of a compiled graph's run. Each run is looked at once."""
    if torch.is_grad_enabled() or not (signature.is_forward and signature.call.may_have_backward):
        return None
    node = newest_node_number()
    if not tag or node == getattr(_thread, "node", None) or not signature.has_met_all_layers:
        return None
    _thread.node = node
    if (selector := ownership.selector_of_running_graph()) is not tag.selector:
        return None
    source = _graph_sources.setdefault(selector, torch.empty(0, device="cpu"))
    _selectors_by_source[id(source)] = selector
    return source


def examine(signature: Signature, x: Tensor, w: Tensor, source: Tensor) -> ExecutionRoute | None:
    """Return a call's route, time its engines if that is due, and schedule its repeats."""
    route = None
    if tag := _tag(signature, w, source):
        route = _route(signature, tag)
        # In a backward pass, even in a recomputed forward, the ranks' communication uses the GPU.
        if signature.is_forward and running_node_number() is None:
            _refine(signature, tag, route, x, w)
    with _lock:
        history.is_fresh = False
        signature.schedule()
    return route


def _route(signature: Signature, tag: ModuleTag) -> ExecutionRoute:
    old = tag.routes.get(signature.number)
    if old and old.cacheable:
        return old
    route = tag.selector.route(signature.call)
    with _lock:
        if next(iter(tag.routes), signature.number) not in history.by_number:
            tag.routes = {}  # The history has grown too long, and has been dropped.
        tag.routes[signature.number] = route
        signature.shape.routes.add(route)
        signature.has_owner = True
        signature.callers.setdefault(tag.selector, weakref.WeakSet()).add(tag)
        start_over(signature)
    return route


def _refine(
    signature: Signature, tag: ModuleTag, route: ExecutionRoute, x: Tensor, w: Tensor
) -> None:
    """Replace the provisional choices of all passes of a shape, once the shape has recurred."""
    selector, call = tag.selector, signature.call
    route.forward_calls += 1
    is_last_chance = route.forward_calls == 1 and is_warming_up_a_graph()
    calls = selector.calls_before_refining(call)
    has_recurred = getattr(_thread, "has_recurred", None)
    is_due = route.forward_calls >= calls if has_recurred is None else has_recurred
    is_due = is_due or is_last_chance or calls == 1
    if not is_due or call.flags != cudnn_flags():
        return
    with _lock:
        routes = [item for item in signature.shape.routes if item.call.flags == call.flags]
    passes = _backward_passes(x.requires_grad, w.requires_grad) * torch.is_grad_enabled()
    if is_last_chance and call.may_have_backward:
        passes = ("dgrad", "wgrad")
    if passes and route.forward_calls == 1:
        routes.append(selector.route(call._replace(passes=passes)))
    selector.refine(call, [route, *routes])


def report(error: Exception) -> None:
    """Warn of a failure in one of the functions above, unless memory merely ran out."""
    if not isinstance(error, torch.OutOfMemoryError):
        failures.report(error)
