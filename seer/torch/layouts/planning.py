"""Turn a recorded graph into the costs that `seer.prediction.layouts` plans with."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from seer.core import torch_operators as operators
from seer.core.errors import SeerError
from seer.prediction.layouts import Cost, LayoutPlan, OperatorCosts, TensorUse, plan_layouts, total
from seer.torch.layouts import trials
from seer.torch.layouts.conversions import converter
from seer.torch.layouts.engines import calls_of
from seer.torch.layouts.forms import Form, data_operands, form_of
from seer.torch.layouts.graph import Graph, Operation, TensorSpec, Value, mapped
from seer.torch.layouts.norms import GroupNorm
from seer.torch.layouts.trials import Side, Timer, Trial

_HOST_US = 12.0
"""The host time of an operator that is not timed. With its backward it takes three times that."""
_BYTES_PER_US = 3e6
"""The speed of such an operator. It is that of a fast GPU, which makes the host count for more."""
_MODULE_CALL_US = 2.0
"""The least that a replay saves for each call of a module, after its guard is paid for."""


class Plan(NamedTuple):
    forms: dict[Operation, Form]
    """The operations that run channels-last."""
    figures: LayoutPlan
    costs: dict[Operation, OperatorCosts]
    """Those of the operations that were timed."""


def _fixed_storages(graph: Graph) -> set[object]:
    """Return the memory that must stay in PyTorch's layout, because writes show in aliases."""
    outside = {value.storage for value in (*graph.inputs, *graph.constants)}
    viewed, fixed = set(), set()
    for operation in graph.operations:
        storage = operation.results[0].storage if operation.results else None
        if operation.is_view:
            viewed.add(storage)
        elif operation.writes and storage in outside and operation.results[0].spec.sizes:
            fixed |= outside  # The caller's tensors may overlap.
        elif operation.writes and storage in viewed:
            fixed.add(storage)
    return fixed


def _input_may_change(operation: Operation, form: Form, graph: Graph) -> bool:
    """Return whether a write could reach the input that seer's norm keeps for the backward pass.

    A model may do that where PyTorch's norm keeps a copy: of an input that autocast casts, or that
    is not contiguous. The caller can write only into an input that needs no conversion.
    """
    if not isinstance(form.function, GroupNorm) or not operation.results[0].spec.requires_grad:
        return False
    x, later = operation.args[0], graph.operations[graph.operations.index(operation) + 1 :]
    writable = [item.results[0] for item in later if item.writes]
    if x.spec.order == x.spec.with_innermost(1).order:
        writable += [*graph.inputs, *graph.constants, *graph.outputs]
    return any(value.storage is x.storage for value in writable)


def possible_forms(graph: Graph, fixed: Iterable[object] = ()) -> dict[Operation, Form]:
    """Return the forms of the convolutions, and of all that other forms connect with them.

    `fixed` is further memory that must stay in PyTorch's layout.
    """
    fixed, forms = {*fixed, *_fixed_storages(graph)}, {}
    axes: dict[Value, int] = {}
    neighbours = defaultdict[Value, list[Operation]](list)
    for operation in graph.operations:
        form = form_of(operation, axes)
        is_fixed = any(value.storage in fixed for value in operation.results)
        if form and not is_fixed and not _input_may_change(operation, form, graph):
            forms[operation] = form
            for value in (*form.operands, *operation.results):
                neighbours[value].append(operation)
        if form and form.axis is not None:
            axes |= dict.fromkeys(operation.results, form.axis)
        elif operation.results and operation.name in operators.OVER_LAST_AXIS:
            axes[operation.results[0]] = len(operation.results[0].spec.sizes) - 1
    pending = [operation for operation, form in forms.items() if form.prepare_weight]
    connected = set(pending)
    for operation in pending:
        for value in (*forms[operation].operands, *operation.results):
            pending += [item for item in neighbours.pop(value, ()) if item not in connected]
            connected.update(pending[len(connected) :])
    return {operation: form for operation, form in forms.items() if operation in connected}


def _described(spec: TensorSpec) -> str:
    order = "" if spec.order == tuple(sorted(spec.order)) else f" in order {spec.order}"
    sizes, dtype = "x".join(map(str, spec.sizes)), str(spec.dtype).removeprefix("torch.")
    return f"{sizes} {dtype}{order}{' with grad' * spec.requires_grad}"


def _caller(operation: Operation, form: Form | None) -> Callable[..., Any]:
    call = form or operation

    def run(*tensors: Tensor) -> Any:
        given = dict(zip(operation.operands, tensors, strict=True))
        if operation.writes:  # Autograd lets nothing write into a leaf.
            given[operation.args[0]] = given[operation.args[0]].clone()
        if form and form.prepare_weight:
            given[form.args[1]] = form.prepare_weight(given[form.args[1]])
        args, kwargs = mapped(
            lambda item: given[item] if isinstance(item, Value) else item, (call.args, call.kwargs)
        )
        return call.function(*args, **kwargs)

    return run


def describe(operation: Operation) -> str:
    args, kwargs = mapped(
        lambda item: _described(item.spec) if isinstance(item, Value) else item,
        (operation.args, operation.kwargs),
    )
    texts = [*map(str, args), *(f"{name}={item}" for name, item in kwargs.items())]
    results = ", ".join(_described(value.spec) for value in operation.results)
    return f"{operation.name}{'_' * operation.writes}({', '.join(texts)}) -> {results}"


def operation_trial(operation: Operation, form: Form) -> Trial:
    operands, results = operation.operands, operation.results
    default = Side(
        _caller(operation, None), [item.spec for item in operands], [item.spec for item in results]
    )
    last = Side(
        _caller(operation, form),
        [form.operands.get(item, item.spec) for item in operands],
        list(map(form.result, results)),
    )
    if form.prepare_weight and (device := trials.gpu_index(results[0].spec.device)) is not None:
        default = default._replace(calls=calls_of(operation, device, is_last=False))
        last = last._replace(calls=calls_of(operation, device, is_last=True))
    return Trial(f"{describe(operation)}, channels on axis {form.axis}", default, last)


class Prices:
    """What operations and conversions cost in eager mode, where each is a kernel of its own."""

    def __init__(self, timer: Timer) -> None:
        self.timer = timer

    def trial(self, operation: Operation, form: Form) -> Trial:
        return operation_trial(operation, form)

    def choose_precompiled(self, convolutions: Iterable[Trial]) -> None:
        """Prepare for convolutions that are about to run channels-last."""
        self.timer.choose_precompiled(convolutions)

    def of_operation(self, operation: Operation, form: Form) -> OperatorCosts:
        if isinstance(form.function, GroupNorm):
            try:
                form.function.load()
            except SeerError:  # PyTorch's norm runs, on PyTorch's layout.
                return OperatorCosts(estimated(operation))
        default, last = self.timer.costs(self.trial(operation, form))
        # On a busy host, a few calls differ by far more than the layouts do.
        if last:
            host_us = min(default.host_us, last.host_us)
            default, last = Cost(default.device_us, host_us), Cost(last.device_us, host_us)
        return OperatorCosts(default, last)

    def of_conversion(self, default: TensorSpec, last: TensorSpec) -> tuple[Cost, Cost | None]:
        """Return the cost of converting a tensor to channels-last, and that of the way back."""
        default = default.packed()
        there = Side(converter(default, last), [default], [last])
        back = Side(converter(last, default), [last], [default])
        description = f"conversion of {_described(default)} to order {last.order}"
        return self.timer.costs(Trial(description, there, back))


def estimated(operation: Operation) -> Cost:
    if not operation.results:
        return Cost()
    factor = 3 if operation.results[0].spec.requires_grad else 1
    if operation.is_view:
        return Cost(0, factor * _HOST_US / 3)
    size = sum(value.spec.bytes for value in (*operation.operands, *operation.results))
    return Cost(min(factor, 2) * size / _BYTES_PER_US, factor * _HOST_US)


def _kept_bytes(convolutions: Sequence[Operation]) -> int:
    """Return about how much a region keeps for its backward pass."""
    values = {
        value
        for operation in convolutions
        if operation.results[0].spec.requires_grad
        for value in (operation.operands[0], operation.results[0])
    }
    return sum(value.spec.bytes for value in values)


def convolutions_of(operations: Sequence[Operation]) -> list[Operation]:
    return [operation for operation in operations if operation.name in operators.CONVOLUTIONS]


def make_plan(graph: Graph, forms: dict[Operation, Form], prices: Prices) -> Plan:
    """Time the forms and the conversions between them, and choose. It may raise NotTimedError."""

    def conversion_costs(default: TensorSpec, last: TensorSpec) -> tuple[Cost, Cost | None]:
        is_free = default.order == last.order
        return (Cost(), Cost()) if is_free else prices.of_conversion(default, last)

    convolutions = {key: prices.trial(key, forms[key]) for key in convolutions_of(list(forms))}
    prices.choose_precompiled(item for item in convolutions.values() if prices.timer.will_run(item))
    timed = {
        operation: prices.of_operation(operation, form)
        for operation, form in forms.items()
        if form.is_timed
    }
    forms = {
        key: form for key, form in forms.items() if key not in timed or timed[key].channels_last
    }
    costs, writers = [], dict[Value, int]()
    last_specs: dict[Value, TensorSpec] = {}
    readers = defaultdict[Value, list[int]](list)
    # Whoever gets an output may keep it too.
    kept_outputs = {value: [None] for value in graph.differentiable_outputs}
    keepers = defaultdict[Value, list[int | None]](list, kept_outputs)  # type: ignore[arg-type]
    in_default = set(graph.outputs)
    for index, operation in enumerate(graph.operations):
        form, estimate = forms.get(operation), estimated(operation)
        default, last = timed.get(operation, (estimate, estimate))
        for value in data_operands(operation):
            spec = form.operands.get(value) if form else None
            if spec and last_specs.setdefault(value, spec).order == spec.order:
                readers[value].append(index)
            else:
                in_default.add(value)
                if spec and last:  # It has its channels on another axis than this operation needs.
                    last = total([last, conversion_costs(value.spec, spec)[0]])
            if _keeps_its_operands(operation):
                keepers[value].append(index if readers[value][-1:] == [index] else None)
        if form:
            writers |= dict.fromkeys(operation.results, index)
            last_specs |= {value: form.result(value) for value in operation.results}
        costs.append(OperatorCosts(default, last if form else None))
    tensors = []
    for value, spec in last_specs.items():
        there, back = conversion_costs(value.spec, spec)
        writer = writers.get(value)
        is_view = writer is not None and graph.operations[writer].is_view
        keeping = (*keepers[value], *[writer] * value.is_kept_by_writer)
        uses = tuple(readers[value]), value in in_default
        size = value.spec.bytes * (value.spec.order != spec.order)
        use = TensorUse(writer, *uses, there, None if is_view else back, size, keeping)
        if value in kept_outputs and writer is not None and use.readers:
            tensors.append(
                use._replace(readers=(), keepers=(None, *keeping[len(keepers[value]) :]))
            )
            use = use._replace(writer=None, keepers=tuple(keepers[value]))
        tensors.append(use)
    kept_bytes = _kept_bytes(convolutions_of(graph.operations))
    figures = plan_layouts(costs, tensors, kept_bytes, _MODULE_CALL_US * graph.module_calls)
    chosen = [graph.operations[index] for index in sorted(figures.channels_last)]
    if not figures.refusal:
        prices.choose_precompiled(convolutions[item] for item in convolutions_of(chosen))
    return Plan({operation: forms[operation] for operation in chosen}, figures, timed)


def _keeps_its_operands(operation: Operation) -> bool:
    """Return whether an operation may keep its operands for the backward pass."""
    keeps_none = {"add", "sub", "relu", "clone", "mean", "sum", "pad", "interpolate"}
    keeps_none |= operators.CASTS | operators.CONCATENATIONS
    has_backward = operation.results[0].spec.requires_grad
    return has_backward and not operation.is_view and operation.name not in keeps_none
