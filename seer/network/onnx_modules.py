"""Turn an ONNX graph into a PyTorch module, which gives it gradients, layouts and peak memory."""

from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor, nn

from seer.core.errors import InputError, quoted
from seer.network import tracing
from seer.network.onnx_operators import FLOATS, OPERATORS
from seer.network.placeholder_ops import ONE_LAUNCH, placeholder
from seer.network.recurrent import recurrent_work
from seer.network.step_ops import StepOp, TracedStep
from seer.parsing.shapes.modules import NamedModule
from seer.parsing.shapes.onnx_graphs import OnnxGraph, OnnxNode, TensorInfo, subgraphs
from seer.parsing.shapes.step_options import InputSpec, StepOptions

_DTYPES: dict[int, torch.dtype] = {
    **dict.fromkeys(FLOATS, torch.float32),
    **{TensorProto.FLOAT16: torch.float16, TensorProto.BFLOAT16: torch.bfloat16},
    **{TensorProto.BOOL: torch.bool, TensorProto.UINT8: torch.uint8, TensorProto.INT8: torch.int8},
}
_RECURRENT = ("LSTM", "GRU", "RNN")
_SIZES_ONLY = ("Shape", "Size")


def _dtype(value: TensorInfo) -> torch.dtype:
    return _DTYPES.get(value.element_type, torch.int64)


class _NodeModule(nn.Module):
    """One ONNX node, run as PyTorch's equivalent or else as a placeholder."""

    def __init__(self, node: OnnxNode) -> None:
        super().__init__()
        self.node = node

    def forward(
        self, inputs: Sequence[Tensor | None], float_dtype: torch.dtype
    ) -> Sequence[Tensor]:
        node = self.node
        op_type, outputs = node.proto.op_type, [value for value in node.outputs if value]
        if op_type in OPERATORS and node.proto.domain in ("", "ai.onnx"):
            # If PyTorch cannot express these attributes, the node gets a placeholder instead.
            with suppress(InputError, RuntimeError, TypeError, ValueError, LookupError):
                results = OPERATORS[op_type](node, self.training, *inputs)
                results = [results] if isinstance(results, Tensor) else results
                computed, others = outputs[: len(results)], outputs[len(results) :]
                if [item.shape for item in results] == [value.sizes for value in computed]:
                    empty = [results[0].new_empty(v.sizes, dtype=_dtype(v)) for v in others]
                    return [*results, *empty]
        present = [item for item in inputs if item is not None]
        work = [ONE_LAUNCH] * len(outputs)
        if op_type in _RECURRENT and len(present) > 2:
            steps = present[0].shape[node.attributes.get("layout", 0)] * len(present[1])
            work[0] = recurrent_work(present[0], present[1:3], steps)
        dtypes = [
            float_dtype if value.element_type in FLOATS else _dtype(value) for value in outputs
        ]
        return [
            placeholder(present, f"onnx:{op_type}", value.sizes, dtype, *cost)
            for value, dtype, cost in zip(outputs, dtypes, work, strict=True)
        ]


class GraphModule(nn.Module):
    """A module that runs an ONNX graph's nodes in order, and frees each value after its last use.

    Floating-point initializers become trainable parameters, except for scalars. Nodes that compute
    only constants are folded away, and those with data-dependent sizes are skipped.
    """

    def __init__(self, graph: OnnxGraph) -> None:
        super().__init__()
        self._name, self._outputs = graph.name, graph.outputs
        self.scalars = graph.scalars
        """The user's values for scalar inputs. They are constants here, and not in `inputs`."""
        self._attribute_names: dict[str, str] = {}
        self._skipped: list[OnnxNode] = []
        self.nodes = nn.ModuleList()
        fed_inputs: dict[str, TensorInfo] = {}
        constant, varying = set[str](), set[str]()
        for node in graph.nodes():
            proto = node.proto
            used = {
                name: value for name, value in zip(proto.input, node.inputs, strict=True) if name
            }
            constant.update(used.keys() & graph.weights)
            fed_inputs |= {
                n: v for n, v in used.items() if v and n not in constant and n not in varying
            }
            varying.update(fed_inputs)
            is_sized = all(used.values()) and all(
                value for name, value in zip(proto.output, node.outputs, strict=True) if name
            )
            is_weight = any(
                name in graph.weights and _is_trainable(value) for name, value in used.items()
            )
            is_constant = not is_weight and constant.issuperset(used) and not subgraphs(proto)
            if is_constant or proto.op_type in _SIZES_ONLY:
                constant.update(proto.output)
            elif not is_sized or subgraphs(proto):
                # Its outputs count as constants, so that later nodes with known sizes still run.
                constant.update(proto.output)
                self._skipped.append(node)
            else:
                _check_reshape(graph.name, node)
                varying.update(proto.output)
                self.nodes.append(_NodeModule(node))
                for name in used.keys() & constant - self._attribute_names.keys():
                    self._store(name, used[name], name in graph.weights)
        if not fed_inputs:
            raise InputError(f"{graph.name}: the graph takes no input of known sizes")
        self._float_dtype = next(
            (_dtype(v) for v in fed_inputs.values() if v.element_type in FLOATS), torch.float32
        )
        self.inputs = tuple(
            InputSpec(
                name, v.sizes, None if v.element_type in FLOATS else str(_dtype(v)).split(".")[1]
            )
            for name in graph.inputs
            if (v := fed_inputs.get(name))
        )

    def _store(self, name: str, value: TensorInfo | None, is_weight: bool) -> None:
        assert value
        tensor = torch.empty(value.sizes, dtype=_dtype(value), device="meta")
        self._attribute_names[name] = key = f"stored{len(self._attribute_names)}"
        if is_weight and _is_trainable(value):
            self.register_parameter(key, nn.Parameter(tensor))
        else:
            self.register_buffer(key, tensor)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        values = {name: getattr(self, key) for name, key in self._attribute_names.items()}
        values |= {spec.name or "": x for spec, x in zip(self.inputs, inputs, strict=True)}
        weights = (item.dtype for item in self.parameters())
        float_dtype, nodes = next(weights, self._float_dtype), list[Any](self.nodes)
        last_use = {name: i for i, module in enumerate(nodes) for name in module.node.proto.input}
        for i, module in enumerate(nodes):
            proto = module.node.proto
            results = module([values.get(name) for name in proto.input], float_dtype)
            values.update(zip(filter(None, proto.output), results, strict=True))
            del results
            for name in proto.input:
                if last_use[name] == i and name not in self._outputs:
                    values.pop(name, None)
        return [
            value for name, value in values.items() if name in self._outputs or name not in last_use
        ]

    def _with_node_name(self, op: StepOp) -> StepOp:
        if not op.layer.startswith("nodes."):
            return op
        node: Any = self.nodes[int(op.layer.removeprefix("nodes."))].node
        return op._replace(layer=node.name)

    def trace_step(self, step: StepOptions) -> TracedStep:
        """Trace one step, with the nodes' names as layers. This consumes the module."""
        inputs = tuple(spec._replace(name=None) for spec in self.inputs)
        traced = tracing.trace_module(NamedModule(self._name, self), step._replace(inputs=inputs))
        op_types = ", ".join(list(dict.fromkeys(node.proto.op_type for node in self._skipped))[:6])
        warnings = [
            f"{self._name}: the time lacks {len(self._skipped)} nodes whose sizes or repeats "
            f"depend on the values in a tensor: {op_types}"
        ]
        ops = list(map(self._with_node_name, traced.ops))
        return traced._replace(ops=ops, warnings=warnings if self._skipped else traced.warnings)


def _check_reshape(name: str, node: OnnxNode) -> None:
    """Refuse a reshape to another batch's stored shape, which ONNX's own inference accepts."""
    x, y = (*node.inputs, None)[0], (*node.outputs, None)[0]
    if node.proto.op_type == "Reshape" and x and y and prod(x.sizes) != prod(y.sizes):
        raise InputError(
            f"{name}, node {quoted(node.name)}: it cannot reshape {list(x.sizes)} to "
            f"{list(y.sizes)}, so the graph holds only for the sizes that it was exported with"
        )


def _is_trainable(value: TensorInfo | None) -> bool:
    return (
        value is not None and value.element_type in FLOATS and any(size > 1 for size in value.sizes)
    )
