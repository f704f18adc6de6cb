"""Choose the layouts of a graph that `torch.compile` hands to Inductor, as a graph pass.

Only the convolutions are timed, since Inductor generates the other kernels later. The pass is set
once the compiler is imported, which would take seconds if seer did it.
"""

import hashlib
import importlib.abc
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from seer.core import torch_operators as operators
from seer.core import torch_private
from seer.prediction.layouts import Cost, OperatorCosts
from seer.torch import cuda, failures, ownership
from seer.torch.calls import cudnn_flags
from seer.torch.layouts.forms import Form, form_of
from seer.torch.layouts.fx_graphs import FxGraph, has_plain_tensors
from seer.torch.layouts.graph import Operation, TensorSpec, Value
from seer.torch.layouts.planning import Prices, convolutions_of, estimated, possible_forms
from seer.torch.layouts.regions import RegionRow, decided
from seer.torch.layouts.trials import Trial
from seer.torch.ownership import ModuleTag

_FUSED_BYTES_PER_US = 6e6
"""What a conversion adds to the kernel that it is fused into: a quarter of a copy, on an H100."""
_COMES_BACK_CONTIGUOUS = ("group_norm", "instance_norm", "glu")


def _keeps_channels_last(operation: Operation) -> bool:
    """Return whether an operator that no trial checks may run channels-last.

    Compiled code fails if a kernel returns other strides than were traced, as 3D paddings can.
    """
    if operation.name in operators.RESAMPLING and len(operation.results[0].spec.sizes) > 4:
        return operation.name == "pad" and operation.argument(2, "mode", "constant") == "constant"
    return operation.name not in _COMES_BACK_CONTIGUOUS


class _FusedPrices(Prices):
    def trial(self, operation: Operation, form: Form) -> Trial:
        """Inductor fuses a convolution's casts and its bias into other kernels."""
        dtype = operation.results[0].spec.dtype
        x, w = (Value(value.spec._replace(dtype=dtype)) for value in operation.args[:2])
        kwargs = {name: item for name, item in operation.kwargs.items() if name != "bias"}
        args = (x, w, None, *operation.args[3:])
        y = operation.results[0].spec._replace(
            requires_grad=x.spec.requires_grad or w.spec.requires_grad
        )
        alone = Operation(operation.function, operation.name, args, kwargs, Value(y))
        return super().trial(alone, form_of(alone, {}) or form)

    def choose_precompiled(self, convolutions: Iterable[Trial]) -> None:
        """Leave them to PyTorch: in compiled code, each call that seer takes enters Python."""

    def of_operation(self, operation: Operation, form: Form) -> OperatorCosts:
        estimate = Cost(estimated(operation).device_us)
        if not form.prepare_weight:
            return OperatorCosts(estimate, estimate if _keeps_channels_last(operation) else None)
        return super().of_operation(operation, form)

    def of_conversion(self, default: TensorSpec, last: TensorSpec) -> tuple[Cost, Cost]:
        cost = Cost((1 + default.requires_grad) * default.bytes / _FUSED_BYTES_PER_US)
        return cost, cost


def _tag_with_layouts(item: Any) -> ModuleTag | None:
    tag = ownership.tag_of_parameter(item) if isinstance(item, Tensor) else None
    return (
        tag if tag and tag.selector.options.layouts and not tag.selector.options.dynamic else None
    )


def _planned(graph: fx.Graph) -> tuple[FxGraph, dict[Operation, Form]] | None:
    placeholders = graph.find_nodes(op="placeholder")
    arguments = torch_private.inputs_being_compiled()
    if len(arguments) != len(placeholders) or not has_plain_tensors(graph):
        return None
    tags = dict(zip(placeholders, map(_tag_with_layouts, arguments), strict=True))
    if not any(tags.values()):
        return None
    parsed = FxGraph(graph)
    convolutions = [item for item in convolutions_of(parsed.graph.operations) if len(item.args) > 1]
    owners = {item: tags.get(parsed.source(item.args[1])) for item in convolutions}
    if not (first := next((item for item in convolutions if owners[item]), None)):
        return None
    tag = owners[first]
    assert tag
    parsed.fixed.update(item.results[0].storage for item in convolutions if not owners[item])
    row = RegionRow("", first.args[0].spec.sizes, len(convolutions), is_compiled=True)
    forms = possible_forms(parsed.graph, parsed.fixed)
    with (
        torch_private.without_dispatch_modes(),
        torch.autocast(cuda.device(0).type, enabled=False),
        torch.enable_grad(),
    ):
        row, plan = decided(row, parsed.graph, forms, tag.selector, _FusedPrices)
    tag.regions.append(row)
    return (parsed, plan.forms) if plan and not row.reason else None


class LayoutPass:
    """It runs after any pass that the user has set."""

    def __init__(self, earlier: Any = None, uuid: object = None) -> None:
        """`uuid` is there for older versions of PyTorch, whose cache keys hold a pickled pass."""
        self.earlier = earlier
        listed = earlier if isinstance(earlier, list | tuple) else [earlier]
        self._passes = [item for item in listed if item is not None]

    def __call__(self, graph: fx.Graph) -> None:
        for function in self._passes:
            function(graph)
        try:
            planned = _planned(graph)
        except Exception as error:
            failures.report(error)
        else:
            if planned:
                planned[0].rewrite(planned[1])

    def uuid(self) -> str | None:
        """Return all that the pass depends on besides the graph, or None if that is not known."""
        earlier = [getattr(item, "uuid", lambda: None)() for item in self._passes]
        tags = map(_tag_with_layouts, torch_private.inputs_being_compiled())
        options = [tag and tag.selector.options for tag in tags]
        digest = hashlib.blake2b(repr((earlier, options, cudnn_flags())).encode(), digest_size=16)
        for path in sorted([*Path(__file__).parent.glob("*.py"), Path(operators.__file__)]):
            digest.update(path.read_bytes())
        return digest.hexdigest() if all(earlier) else None

    def __reduce__(self) -> tuple[Any, ...]:
        return LayoutPass, (self.earlier, self.uuid())

    def __deepcopy__(self, memo: object) -> "LayoutPass":
        return self


class _ImportWatcher(importlib.abc.MetaPathFinder):
    """It finds no module, and only notices when the compiler is about to be imported."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        if name == torch_private.COMPILER_ENTRY:
            _set_pass(ownership.covers_anything())


def _set_pass(is_wanted: bool) -> None:
    current = torch_private.graph_pass()
    if is_wanted and not isinstance(current, LayoutPass):
        torch_private.declare_graph_pass(LayoutPass)
        torch_private.set_graph_pass(LayoutPass(current))
    elif not is_wanted and isinstance(current, LayoutPass):
        torch_private.set_graph_pass(current.earlier)


_watcher = _ImportWatcher()


def update() -> None:
    """Set or remove the pass, by whether seer covers anything now."""
    is_wanted = ownership.covers_anything() and torch_private.has(torch_private.LAYOUTS)
    is_imported = torch_private.COMPILER_ENTRY in sys.modules
    if is_imported:
        _set_pass(is_wanted)
    if _watcher in sys.meta_path:
        sys.meta_path.remove(_watcher)
    if is_wanted and not is_imported:
        sys.meta_path.insert(0, _watcher)
