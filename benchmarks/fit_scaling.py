"""Fit the weights of seer/prediction/scaling.py to timed steps and layers, for other_cards.py."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

from seer.core.problem import Conv
from seer.network import wall_time
from seer.network.operators import times
from seer.network.operators.default_engines import cudnn_problem
from seer.network.operators.lowering import CONVOLUTION, FUSED
from seer.network.operators.scaling import as_kernels
from seer.network.step_ops import StepOp
from seer.network.step_predictor import FUSED_BANDWIDTH_SHARE, StepPredictor
from seer.prediction import scaling, transfer
from seer.prediction.features import feature_matrix
from seer.prediction.geometry import FloatArray
from seer.prediction.registry import REFERENCE_GPU
from seer.prediction.roofline import Roofline
from seer.prediction.scaling import DIVISION, GDDR, Kernels, SustainedRates
from seer.prediction.specs import GpuSpec
from seer.training.optimizer import jax, jnp

PENALTIES = {DIVISION: 3e-5, GDDR: 7e-4, scaling.NARROW_SM: 1e-4}
PENALTY_OF_ARCHITECTURE = 1.2e-3
"""L2 penalties on the weights. What one architecture does not need goes to all that are like it."""
WITHOUT_FACTORS = 0.1
"""The weight of the error without any factor, since GPUs with HBM get the division alone."""
NEGLIGIBLE = 1e-3
"""A kernel with a smaller share of its step is held at its unfitted time."""
ITERATIONS = 80

REFERENCE = StepPredictor(REFERENCE_GPU)


class Calls(NamedTuple):
    """Kernels on the reference GPU, each with its number of calls."""

    kernels: Kernels
    counts: FloatArray
    launch_us: FloatArray
    operator_features: NDArray[np.float32] | None = None


def layer_calls(convs: Sequence[Conv], counts: Sequence[float]) -> Calls:
    """Describe convolutions of one dtype by their fastest candidates."""
    model = REFERENCE.model
    features = feature_matrix([cudnn_problem(conv, model) for conv in convs], model.peak_rates)
    fastest = [
        group[0]
        for start in range(0, len(convs), 256)
        for group in transfer.fastest_engines(
            model.require_engines(), features[start : start + 256]
        )
    ]
    if convs[0].dtype == "fp32":
        fastest = list(map(min, fastest, map(min, model.algorithms.estimates(features))))
    time_us = np.array([estimate.time_us for estimate in fastest])
    tensor_core = np.array([model.variant_of(estimate).tensor_core for estimate in fastest])
    kernels = transfer.as_kernels(features, time_us, tensor_core)
    return Calls(kernels, np.array(counts, dtype=float), time_us - kernels.time_us)


class StepCalls(NamedTuple):
    calls: Sequence[Calls]
    gaps_us: float
    host_us: float


def step_calls(ops: Sequence[StepOp]) -> StepCalls:
    convs, others = Counter[Any](), Counter[Any]()
    for op in ops:
        in_cudnn = op.conv and op.device_op.call.name.startswith(CONVOLUTION)
        (convs if in_cudnn else others)[op.conv if in_cudnn else op.device_op] += op.calls
    names = [op.call.name for op in others]
    matrix, time_us, launch_us = REFERENCE.measured_gpu_times(list(others))
    shares = [FUSED_BANDWIDTH_SHARE if name == FUSED else 1 for name in names]
    kernels = as_kernels(names, matrix, time_us - launch_us)
    calls = [Calls(kernels, np.divide(list(others.values()), shares), launch_us, matrix)]
    calls += [layer_calls(list(convs), list(convs.values()))] if convs else []
    gaps_us = wall_time.GAP_US * sum(op.calls for op in ops)
    return StepCalls(calls, gaps_us, sum(wall_time.host_times_us(ops, REFERENCE)))


class Example(NamedTuple):
    """A timed step, or some single layers that each have a time of their own."""

    gpu: GpuSpec
    work: StepCalls | Calls
    time_us: Any
    overhead_us: Any = 0
    """The part of each layer's time that is the host's."""


class Problem:
    """Examples as flat arrays, with a row for each kernel, so that any subset can be fitted."""

    def __init__(self, examples: Sequence[Example]) -> None:
        assert REFERENCE.spec
        source, blocks = SustainedRates.of(REFERENCE.spec), []
        every_call = [calls for example in examples for calls in self._calls_of(example)]
        self.traits = list({name: 0 for calls in every_call for name in calls.kernels.traits})
        of_gpus = (scaling.groups_of(example.gpu.capability) for example in examples)
        # Single layers in fp32 are too narrow a sample for factors of their own architectures.
        self.groups = [GDDR, scaling.NARROW_SM, *sorted({x[0] for x in of_gpus if GDDR in x})]
        measured, fixed, host, self.example_of = [], [], [], list[int]()
        for number, (gpu, work, time_us, overhead_us) in enumerate(examples):
            first, is_step = len(self.example_of), isinstance(work, StepCalls)
            measured.append(np.atleast_1d(time_us))
            self.example_of += [number] * len(measured[-1])
            fixed.append(np.zeros(len(measured[-1])) + getattr(work, "gaps_us", overhead_us))
            host.append(np.zeros(len(measured[-1])) + getattr(work, "host_us", 0))
            member = np.isin(self.groups, scaling.groups_of(gpu.capability))
            for kernels, counts, launch_us, matrix in self._calls_of(examples[number]):
                zeros = np.zeros(len(counts))
                floors_us = (
                    zeros if matrix is None else times.floors_us(matrix, Roofline.of_spec(gpu))
                )
                blocks.append(
                    (
                        np.column_stack([kernels.traits.get(name, zeros) for name in self.traits]),
                        np.tile(member, (len(counts), 1)),
                        *scaling.squared_demands(kernels, source, SustainedRates.of(gpu)),
                        *(counts, launch_us, floors_us),
                        first + np.arange(len(counts)) * (not is_step),
                    )
                )
        self._measured, fixed_us, self._host = map(np.concatenate, (measured, fixed, host))
        *columns, rows = map(np.concatenate, zip(*blocks, strict=True))
        unfitted = np.array(self._kernel_us(self._zeros(), columns, 1))
        kept = unfitted > NEGLIGIBLE * self._measured[rows]
        self._fixed = fixed_us + np.bincount(rows[~kept], unfitted[~kept], len(fixed_us))
        self._columns = [jnp.asarray(column[kept], jnp.float32) for column in columns]
        self._rows = jnp.asarray(rows[kept])
        self._gradient = jax.jit(jax.value_and_grad(self._loss))

    @staticmethod
    def _calls_of(example: Example) -> Sequence[Calls]:
        return example.work.calls if isinstance(example.work, StepCalls) else [example.work]

    def _zeros(self) -> FloatArray:
        return np.zeros((len(self.traits), 1 + len(self.groups), 3))

    @staticmethod
    def _kernel_us(weights: Any, columns: Sequence[Any], with_factors: float) -> Any:
        traits, member, known, rest, counts, launch_us, floors_us = columns
        sums = (traits @ weights.reshape(len(weights), -1)).reshape(len(counts), -1, 3)
        log_factors = with_factors * (sums[:, 1:] * member[:, :, None]).sum(axis=1)
        squares = scaling.squared_parts(known, rest, sums[:, 0], log_factors, jnp)
        return counts * jnp.maximum(launch_us + jnp.sqrt(squares.sum(axis=1) + 1e-9), floors_us)

    def _loss(self, weights: Any, importance: Any, columns: Sequence[Any], rows: Any) -> Any:
        def error(with_factors: float) -> Any:
            kernel_us = self._kernel_us(weights, columns, with_factors)
            device_us = self._fixed + jax.ops.segment_sum(kernel_us, rows, len(self._fixed))
            ratios = jnp.maximum(device_us, self._host) / self._measured
            # It grows ever more slowly, since some published times are of another version's faults.
            return 0.3 * importance @ jnp.log1p(jnp.hypot(ratios - 1, 0.02) / 0.3)

        names = (DIVISION, *self.groups)
        penalties = np.array([PENALTIES.get(name, PENALTY_OF_ARCHITECTURE) for name in names])
        return error(1) + WITHOUT_FACTORS * error(0) + (penalties[:, None] * weights**2).sum()

    def fit(self, importance: FloatArray) -> dict[str, dict[str, list[float]]]:
        """Return the weights by trait and group, given the importance of each example's times."""
        shape, of_times = self._zeros().shape, importance[self.example_of]

        def loss_and_gradient(flat: FloatArray) -> tuple[float, FloatArray]:
            arguments = of_times / of_times.sum(), self._columns, self._rows
            loss, gradient = self._gradient(flat.reshape(shape), *arguments)
            return float(loss), np.array(gradient, dtype=float).ravel()

        start, limits = self._zeros().ravel(), {"maxiter": ITERATIONS}
        best = optimize.minimize(
            loss_and_gradient, start, jac=True, method="L-BFGS-B", options=limits
        )
        return {
            trait: {
                name: (row.round(3) + 0).tolist()
                for name, row in zip((DIVISION, *self.groups), rows, strict=True)
                if name == DIVISION or row.round(3).any()
            }
            for trait, rows in zip(self.traits, best.x.reshape(shape), strict=True)
        }
