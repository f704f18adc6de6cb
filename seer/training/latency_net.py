"""Train the latency net: an ensemble of MLPs from a problem and a variant to time and workspace."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seer.core.candidates import level_of
from seer.core.kernel_names import HELPER_ROLES
from seer.prediction import nets
from seer.prediction.catalog import Catalog, Variant
from seer.prediction.features import COLUMN
from seer.prediction.geometry import launch_geometry, normalized
from seer.training import optimizer
from seer.training.optimizer import jax, jnp, optax

SIZE = optimizer.NetSize(width=128, gates=96, blocks={"trunk": 2, "pair": 3})
ENSEMBLE_SIZE = 3
"""The number of MLPs whose predictions are averaged. Three have a tenth less error than one."""
BATCH_ROWS = 2048
MIN_STEPS = 100

_ROWS_PER_PROBLEM = 10
_AUXILIARY_WEIGHT = 0.2
"""The weight of the losses on launches and workspace. These tasks also improve the time."""
_RANKING_WEIGHT = 0.5
"""The weight of the loss on the time differences between a problem's fastest engines."""
_SPREAD_WEIGHT, _TAUGHT_SPREAD_WEIGHT = 0.02, 0.1
_CONTENDER = 1.5
"""An engine within this factor of the fastest has full weight in the ranking loss."""
_SMOOTH_BELOW = 0.02
_INITIAL_TERMS = (-1, -1, -3, -0.5, 0, -3)
_INITIAL_SPREAD = -2
_OUTPUT_SCALE = 0.25
"""Scales the output layer, which lowers its effective learning rate."""


class LatencyExamples(NamedTuple):
    """The inputs and targets of some measured calls. A target that was not recorded is NaN."""

    variants: Any
    geometry: Any
    terms: Any
    log_time: Any
    ranking_weight: Any
    """The weight in the ranking loss: 1 for an engine near its problem's fastest, falling to 0."""
    counts: Any
    """The logs of the main kernel's share of the time, of the number of launches, and of the
    blocks launched over those that the tile gives."""
    helpers: Any
    needs_workspace: Any
    log_workspace: Any
    spread: Any
    """The expected error, which only a teacher gives."""


class LatencyData(NamedTuple):
    """Examples in the order of their problems."""

    examples: LatencyExamples
    problems: NDArray[np.intp]
    """Each example's row in `inputs`."""
    inputs: NDArray[np.float32]
    geometry_scales: NDArray[np.float64]
    """The minimum, maximum, mean and spread that normalize the geometry."""


def ranking_weights(slowdowns: Any) -> Any:
    """Return the `ranking_weight` of engines, given their times over that of the fastest."""
    return np.minimum(_CONTENDER / slowdowns, 1) ** 3


def _tokens(variant: Variant) -> list[str]:
    """List the traits that a variant may share with others. Its embedding is the sum of theirs."""
    engine, *knobs = (
        variant.name.split("_") if level_of(variant.name) == "engine" else [variant.name]
    )
    prefix = f"{variant.pass_} {engine}"
    return [
        *(prefix, f"{variant.pass_} {variant.name} alone", *(f"{prefix} {knob}" for knob in knobs)),
        f"{variant.tile} {variant.kernel[:4] * variant.tiled}",
        f"{variant.kernel[:9]} {variant.tensor_core}",
        f"{variant.cluster}",
        *(knob for knob in knobs if knob.startswith(("k12=", "k25="))),
    ]


def _token_table(catalog: Catalog) -> NDArray[np.intp]:
    """Return a row of token ids for each variant, padded with 0."""
    tokens = [_tokens(variant) for variant in catalog.variants]
    ids = {token: i for i, token in enumerate(sorted(set().union(*tokens)), 1)}
    table = np.zeros((len(tokens), max(map(len, tokens))), dtype=np.intp)
    for row, names in zip(table, tokens, strict=True):
        row[: len(names)] = [ids[token] for token in names]
    return table


def measured_data(
    timed: pd.DataFrame,
    features: NDArray[np.float32],
    inputs: NDArray[np.float32],
    catalog: Catalog,
    scales: Any = None,
) -> LatencyData:
    """Build examples from measurements with `variant_index`. `inputs` are the encoded `features`.

    The geometry's scales are fitted here unless given.
    """
    timed = timed.sort_values("problem", kind="stable")

    def column(name: str) -> NDArray[np.float64]:
        return timed[name].to_numpy(float, na_value=np.nan)

    row_features = features[timed["problem"].to_numpy()]
    variants = timed["variant_index"].to_numpy(np.intp)
    geometry = launch_geometry(row_features, catalog, variants, column("split_k"))
    raw, time = geometry.inputs, column("time_us")
    if scales is None:
        ranges = raw.min(axis=0), raw.max(axis=0)
        scales = np.array([*ranges, raw.mean(axis=0), 2 * raw.std(axis=0) + 0.01])
    is_engine = (timed["level"] == "engine").to_numpy(bool)
    best = timed.groupby(["problem", "level"])["time_us"].transform("min").to_numpy(float)
    counts = [
        column("kernel_us") / time,
        column("launches"),
        column("blocks") * column("kernel_calls") / geometry.blocks,
    ]
    workspace = np.where(is_engine, column("workspace_bytes"), np.nan)
    fields = (
        normalized(geometry, scales),
        geometry.terms,
        np.log(time / row_features[:, COLUMN["roofline_us"]]),
        is_engine * ranking_weights(time / best),
        np.log(np.maximum(counts, 1e-6)).T,
        timed[list(HELPER_ROLES)].to_numpy(float),
        np.sign(workspace),
        np.log(np.where(workspace > 0, workspace, np.nan)),
        np.full(len(timed), np.nan),
    )
    examples = LatencyExamples(variants, *(array.astype(np.float32) for array in fields))
    return LatencyData(examples, timed["problem"].to_numpy(), inputs, scales)


def _batches(data: LatencyData, rng: np.random.Generator) -> Iterator[Any]:
    """Yield padded batches of whole problems, so that each goes through the trunk once."""
    rows, problems, inputs, _ = data
    problem_ids, starts, sizes = np.unique(problems, return_index=True, return_counts=True)
    batch_rows = max(min(BATCH_ROWS, len(problems)), sizes.max())
    batch_problems = min(
        len(problem_ids), max(BATCH_ROWS // _ROWS_PER_PROBLEM, int(batch_rows / sizes.mean()))
    )
    while True:
        order, offset = rng.permutation(len(problem_ids)), 0
        while offset + batch_problems <= len(order):
            chosen = order[offset : offset + batch_problems]
            counts = sizes[chosen[: np.searchsorted(sizes[chosen].cumsum(), batch_rows, "right")]]
            offset += len(counts)
            problem_of_row = np.repeat(np.arange(len(counts)), counts)
            indices = (
                np.arange(len(problem_of_row))
                + (starts[chosen[: len(counts)]] - counts.cumsum() + counts)[problem_of_row]
            )
            mask = np.arange(batch_rows) < len(problem_of_row)
            indices = np.resize(indices, batch_rows)
            problem_of_row = np.resize(problem_of_row, batch_rows)
            yield (
                inputs[problem_ids[chosen]],
                problem_of_row,
                mask,
                LatencyExamples(*(field[indices] for field in rows)),
            )


def _smooth_l1(difference: Any) -> Any:
    return jnp.sqrt(difference**2 + _SMOOTH_BELOW**2)


def _where_known(loss: Any, output: Any, target: Any) -> Any:
    return jnp.isfinite(target) * loss(output, jnp.nan_to_num(target, posinf=0, neginf=0))


def _auxiliary_loss(outputs: Any, rows: LatencyExamples) -> Any:
    def l1(output: Any, target: Any) -> Any:
        return _smooth_l1(output - target)

    bce = optax.sigmoid_binary_cross_entropy
    counts = _where_known(l1, outputs[:, nets.KERNEL_SHARE : nets.BLOCKS + 1], rows.counts)
    size = nets.log_workspace(outputs, rows.terms, jnp)
    return (
        counts @ jnp.array([1, 0.5, 0.3])
        + 0.3 * _where_known(bce, outputs[:, nets.HELPERS], rows.helpers).sum(axis=1)
        + 0.5 * _where_known(bce, outputs[:, nets.NEEDS_WORKSPACE], rows.needs_workspace)
        + 0.5 * _where_known(l1, size, rows.log_workspace)
    )


def _initial_weights(rng: np.random.Generator, inputs: int, tokens: int, geometry: int) -> Any:
    bias = optimizer.zeros(nets.LATENCY_OUTPUTS)
    bias[nets.TIME_TERMS], bias[nets.SPREAD] = _INITIAL_TERMS, _INITIAL_SPREAD
    return {
        **optimizer.initial_weights(rng, inputs, SIZE),
        "tokens": optimizer.random_matrix(rng, SIZE.width, tokens).T,
        "geometry": optimizer.random_matrix(rng, geometry, SIZE.width),
        "output": optimizer.zeros(SIZE.width, nets.LATENCY_OUTPUTS),
        "output_bias": bias,
    }


def _pretrained_member(stacked: optimizer.Weights, member: int, tokens: int) -> optimizer.Weights:
    """Return one member of a trained ensemble, for fine-tuning.

    Its token embeddings start at zero, and learn what changes for similar variants.
    """
    weights = {name: array[member] for name, array in stacked.items()}
    weights["output"] = weights["output"] / np.float32(_OUTPUT_SCALE)
    return {**weights, "tokens": optimizer.zeros(tokens, weights["variants"].shape[1])}


def train_latency_net(
    data: LatencyData,
    catalog: Catalog,
    epochs: int,
    progress: optimizer.Progress,
    pretrained: optimizer.PretrainedNet | None = None,
) -> dict[str, NDArray[Any]]:
    """Train the ensemble, from scratch or from a pretrained one, and return its stored arrays."""
    inherited = dict(pretrained.weights) if pretrained else {}
    disagreement = inherited.pop("disagreement", np.zeros(1))
    inherited.pop("geometry_scales", None)
    tokens = _token_table(catalog)

    def inference_weights(weights: optimizer.Weights) -> dict[str, Any]:
        layers = {name: array for name, array in weights.items() if name != "tokens"}
        embeddings = (weights["tokens"][tokens] * (tokens > 0)[..., None]).sum(axis=1)
        embeddings += weights.get("variants", 0)
        return {**layers, "variants": embeddings, "output": weights["output"] * _OUTPUT_SCALE}

    def loss(weights: optimizer.Weights, batch: Any) -> Any:
        problems, problem_of_row, mask, examples = batch
        net = inference_weights(weights)
        trunk = nets.trunk(net, problems, jnp)[problem_of_row]
        hidden = nets.latency_hidden(net, trunk, examples.variants, examples.geometry, jnp)
        outputs = hidden @ net["output"] + net["output_bias"]
        error = nets.log_time(outputs, examples.terms, jnp) - examples.log_time
        ranking_weight = examples.ranking_weight * mask
        # An error that all of a problem's engines share does not change their ranking.
        sums = jax.ops.segment_sum(
            jnp.stack([error * ranking_weight, ranking_weight], 1), problem_of_row, len(problems)
        )
        shared_error = (sums[:, 0] / (sums[:, 1] + 1e-6))[problem_of_row]
        spread, is_taught = outputs[:, nets.SPREAD], jnp.isfinite(examples.spread)
        deviation = jnp.where(is_taught, examples.spread, _smooth_l1(jax.lax.stop_gradient(error)))
        # Fine-tuning soon overfits its few rows, whose errors would teach spreads far too narrow.
        spread_weight = _TAUGHT_SPREAD_WEIGHT * is_taught if pretrained else _SPREAD_WEIGHT
        # The third term is the negative log likelihood of the error under a Laplace distribution.
        losses = (
            _smooth_l1(error)
            + _RANKING_WEIGHT * ranking_weight * _smooth_l1(error - shared_error)
            + spread_weight * (deviation * jnp.exp(-spread) + spread)
            + _AUXILIARY_WEIGHT * _auxiliary_loss(outputs, examples)
        )
        return (losses * mask).mean()

    def training_run(member: int) -> optimizer.TrainingRun:
        rng, count = np.random.default_rng(member), tokens.max() + 1
        if inherited:
            weights = _pretrained_member(inherited, member, count)
        else:
            widths = data.inputs.shape[1], count, data.examples.geometry.shape[1]
            weights = _initial_weights(rng, *widths)
        return optimizer.TrainingRun(weights, _batches(data, rng))

    steps = max(MIN_STEPS, epochs * len(data.problems) // BATCH_ROWS)
    runs = list(map(training_run, range(len(inherited["output"]) if inherited else ENSEMBLE_SIZE)))
    config = pretrained.config if pretrained else optimizer.FROM_SCRATCH
    members = list(
        map(inference_weights, optimizer.train_nets(runs, loss, steps, config, progress))
    )
    stacked = {name: np.array([np.atleast_2d(net[name]) for net in members]) for name in members[0]}
    return {
        **optimizer.to_stored_arrays("timer", stacked),
        "timer_geometry_scales": data.geometry_scales,
        "timer_disagreement": disagreement,
    }
