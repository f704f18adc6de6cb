"""Write a region's plan as one Python function, which calls its operators one after another.

It calls no module, so it takes less host time than the code that it stands for. Each operation that
keeps PyTorch's layout gets operands with exactly the strides of the recording, and so does the
caller. A tensor is freed after its last use.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor

from seer.core import torch_operators as operators
from seer.torch.layouts.conversions import converter, with_contiguous_gradient, with_gradient_in
from seer.torch.layouts.forms import Form, as_layer, data_operands
from seer.torch.layouts.graph import (
    Graph,
    ListChange,
    Operation,
    Order,
    TensorSpec,
    Value,
    children,
    leaves,
    rebuilt,
)

Program = Callable[[list[Tensor], list[Tensor], list[list[Any]]], Any]
"""It takes the inputs in a list that it empties, the guard's tensors and the arguments' lists."""


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self._namespace: dict[str, Any] = {}
        self._lines: list[str] = []
        self._last_lines: dict[str, int] = {}
        """For each variable, the index of the last line that names it."""
        self._originals: dict[Value, tuple[str, TensorSpec | None]] = {}
        """Each value's variable as it was made, with its layout unless that is PyTorch's."""
        self._copies: dict[Value, dict[Order | str | None, str]] = {}
        self._outside = {value.storage for value in (*graph.inputs, *graph.constants)}
        self._exposed = graph.exposed_inputs
        names = {value: self._variable() for value in graph.inputs}
        self._originals |= {value: (name, None) for value, name in names.items()}
        self.emit(f"[{', '.join(names.values())}] = inputs; inputs.clear()")
        for value, index in graph.constants.items():
            self._originals[value] = f"state[{index}]", None

    def _constant(self, item: Any) -> str:
        self._namespace[name := f"c{len(self._namespace)}"] = item
        return name

    def _variable(self) -> str:
        self._last_lines[name := f"v{len(self._last_lines)}"] = 0
        return name

    def emit(self, line: str) -> None:
        for name in self._last_lines.keys() & re.findall(r"\bv\d+\b", line):
            self._last_lines[name] = len(self._lines)
        self._lines.append(line)

    def _copy(self, value: Value, kind: Any, function: Callable[..., Tensor], source: str) -> str:
        copies = self._copies.setdefault(value, {})
        if kind not in copies:
            copies[kind] = self._variable()
            self.emit(f"{copies[kind]} = {self._constant(function)}({source})")
        return copies[kind]

    def tensor(self, value: Value, wanted: TensorSpec | None = None) -> str:
        """Return a variable that holds a value in a layout, or by default in PyTorch's."""
        name, spec = self._originals[value]
        if wanted is None:
            return self._copy(value, None, converter(spec, value.spec), name) if spec else name
        if wanted.order == (spec or value.spec).order:
            return name
        if wanted.order == value.spec.order:
            return self.tensor(value)
        return self._copy(value, wanted.order, converter(spec or value.spec, wanted), name)

    def expression(self, item: Any, names: dict[Value, str]) -> str:
        if isinstance(item, Value):
            return names[item]
        items = children(item)
        if items is None or (type(item) in (tuple, slice) and not _is_rebuilt(item)):
            return self._constant(item)
        text = "".join(f"{self.expression(inner, names)}, " for inner in items)
        if type(item) in (tuple, list):
            return f"({text})" if type(item) is tuple else f"[{text}]"
        return f"{self._constant(functools.partial(rebuilt, item))}([{text}])"

    def operation(self, operation: Operation, form: Form | None) -> None:
        call = form or operation
        names = {value: self._originals[value][0] for value in operation.operands}
        for value in data_operands(operation):
            names[value] = name = self.tensor(value, form.operands.get(value) if form else None)
            if value in self._exposed and name == self._originals[value][0]:
                names[value] = self._copy(value, "view", with_contiguous_gradient, name)
        if form and form.prepare_weight:
            weight, kind = form.args[1], form.prepare_weight
            names[weight] = self._copy(weight, kind, form.prepare_weight, names[weight])
        texts = [self.expression(item, names) for item in call.args]
        texts += [f"{key}={self.expression(item, names)}" for key, item in call.kwargs.items()]
        function = self._constant(call.function)
        if operation.name in operators.CONVOLUTIONS:
            texts[:0] = f"{self._constant(operation.module)}()", function
            function = self._constant(as_layer)
        text = f"{function}({', '.join(texts)})"
        variables = [self._variable() for _ in operation.results]
        if operation.name in operators.SETTERS:
            self.emit(text)
            text = names[operation.args[0]]
        comma = "," * isinstance(operation.result, tuple)
        self.emit(f"{', '.join(variables)}{comma} = {text}")
        for value, variable in zip(operation.results, variables, strict=True):
            self._originals[value] = variable, form.result(value) if form else None
        if operation.writes:
            self._forget_copies(operation.results[0])

    def _forget_copies(self, written: Value) -> None:
        is_outside = written.storage in self._outside and bool(written.spec.sizes)
        stale = self._outside if is_outside else {written.storage}
        for value in [value for value in self._copies if value.storage in stale]:
            del self._copies[value]

    def continue_from_output(self, value: Value) -> None:
        """Convert a value for the caller now, and let all that follows depend on that copy."""
        self._originals[value] = self.tensor(value), None
        self._copies.pop(value, None)

    def fill_list(self, index: int, items: list[Any]) -> None:
        names = {value: self.tensor(value) for value in leaves(items, Value)}
        self.emit(f"lists[{index}][:] = {self.expression(items, names)}")

    def hold_gradient(self, value: Value) -> None:
        name, spec = self._originals[value]
        if spec and spec.requires_grad:
            self.emit(
                f"{self._constant(functools.partial(with_gradient_in, spec.strides))}({name})"
            )

    def function(self, result: str) -> Program:
        self.emit(f"return {result}")
        lines = list(self._lines)
        for name, index in self._last_lines.items():
            lines[index] += f"; del {name}"
        source = "\n    ".join(["def region(inputs, state, lists):", *lines[:-1], self._lines[-1]])
        exec(compile(source, "<a region of seer.torch.layouts>", "exec"), self._namespace)
        return self._namespace.pop("region")  # type: ignore[no-any-return]


def _is_rebuilt(item: Any) -> bool:
    """Return whether a container holds a tensor, or anything that the caller could change."""
    items = children(item)
    if items is None:
        return isinstance(item, Value)
    return type(item) not in (tuple, slice) or any(map(_is_rebuilt, items))


def _is_reduction(operation: Operation, form: Form) -> bool:
    """Return whether a form is PyTorch's own reduction, whose gradient is contiguous."""
    name = operation.name
    is_reduction = name in operators.REDUCTIONS or name.startswith("adaptive_avg")
    return is_reduction and form.function is operation.function


def write_program(graph: Graph, forms: dict[Operation, Form]) -> Program:
    """Return a function that runs the graph, with some of its operations in these forms."""
    writer, outputs = _Writer(graph), graph.differentiable_outputs
    reads = Counter(value for operation in graph.operations for value in data_operands(operation))
    # A list changes where the module changes it, which frees its tensors and holds after an error.
    # That is put off while it has a tensor that is neither an input nor an output.
    changes, known = defaultdict[int, list[ListChange]](list), {*graph.inputs, *graph.outputs}
    for change in graph.list_changes:
        if known.issuperset(leaves(change.items, Value)):
            changes[change.operation_index].append(change)
    for index, operation in enumerate(graph.operations):
        for change in changes[index]:
            writer.fill_list(change.list_index, change.items)
        form = forms.get(operation)
        if form and _is_reduction(operation, form) and reads[operation.args[0]] == 1:
            writer.hold_gradient(operation.args[0])
        if operation.results:
            writer.operation(operation, form)
        for value in operation.results:
            if value in outputs:
                writer.continue_from_output(value)
    names = {value: writer.tensor(value) for value in graph.outputs}
    for index, items in enumerate(graph.lists):
        writer.fill_list(index, items)
    return writer.function(writer.expression(graph.result, names))
