"""Kernel names, occupancy, launch geometry, and the latency net that reads it."""

import numpy as np
import pytest
from hypothesis import given

from seer import Conv
from seer.core.kernel_names import MAIN_ROLE, family_of, plain_name, role_of, tile_of
from seer.core.occupancy import blocks_per_sm
from seer.core.problem import DTYPES, PASSES, as_cudnn_runs_it, with_resolved_dtype
from seer.generation.sets import generate
from seer.prediction import nets
from seer.prediction.catalog import FLAT, Catalog, Variant
from seer.prediction.features import PeakRates, feature_matrix
from seer.prediction.geometry import launch_geometry
from seer.prediction.model import Model, read_model
from seer.prediction.registry import find_model
from seer.prediction.weights import PairLayers, arrays_of
from tests.core.test_problem import convs, seeded

XMMA = (
    "sm90_xmma_fprop_implicit_gemm_f16f16_f16f32_f32_nhwckrsc_nhwc_tilesize128x64x32"
    "_warpgroupsize1x1x1_g1"
)
PEAK_RATES = PeakRates(100, dict.fromkeys(DTYPES, 1e8), 1e6, 2.0)


@pytest.mark.parametrize(
    ("name", "plain", "role", "tile"),
    [
        (XMMA + "_execute_kernel__5x_cudnn", XMMA, MAIN_ROLE, (128, 64, 32)),
        (
            "_Z17wgrad_alg0_engineIfLi128ELi6ELi7ELi3ELi3E",
            "wgrad_alg0_engine",
            MAIN_ROLE,
            (64, 128, 8),
        ),
        ("_ZN5cudnn3ops16nchwToNhwcKernelIffE", "nchwToNhwcKernel", "layout conversion", None),
        ("_Z15fft2d_r2c_32x32IfE", "fft2d_r2c_32x32", "transform", None),
        ("memset", "memset", "clearing", None),
    ],
)
def test_a_name_gives_its_role_and_tile(name, plain, role, tile):
    assert (plain_name(name), role_of(name), tile_of(name)) == (plain, role, tile)


def test_a_family_spans_dtypes_but_not_tiles():
    assert family_of(XMMA) == family_of(XMMA.replace("f16", "bf16"))
    assert family_of(XMMA) != family_of(XMMA.replace("128x64", "64x64"))


@pytest.mark.parametrize(
    ("threads", "registers", "shared_bytes", "blocks"),
    [(32, 16, 0, 32), (256, 16, 0, 8), (256, 128, 0, 2), (128, 168, 0, 3), (128, 32, 49152, 4)],
    ids=["blocks", "threads", "registers", "registers of one scheduler", "shared memory"],
)
def test_each_limit_bounds_the_occupancy(threads, registers, shared_bytes, blocks):
    assert blocks_per_sm({}, threads, registers, shared_bytes) == blocks


def test_the_gpus_own_limits_count():
    assert blocks_per_sm({"threads_per_sm": 1024}, 256, 16, 0) == 4


def launched(conv, tile, cluster=(1, 1), split_k=1):
    fields = {"kernel": "", "kernel_share": 1, "tiled": True, "slots": 200, "splits": (1, 9)}
    fields |= dict.fromkeys(("tensor_core", "compiled", "deterministic"), True)
    fields |= {"tile": tile, "cluster": cluster, "buffer_share": 0, "measurements": 1}
    stored = [Variant(name, "eng1", **fields)._asdict() for name in PASSES]
    variant = np.array([PASSES.index(conv.pass_)])
    matrix = feature_matrix([conv], PEAK_RATES)
    return launch_geometry(
        matrix, Catalog(stored, PEAK_RATES.sm_count), variant, np.array([float(split_k)])
    )


@pytest.mark.parametrize(
    ("changes", "arguments", "blocks"),
    [
        ({}, [(128, 64, 32, 1)], 8 * 2),  # 1000 positions by 96 channels.
        ({}, [(128, 64, 32, 1), (3, 1)], 9 * 2),
        ({}, [(256, FLAT, 1, 1)], 375),
        ({"groups": 4}, [(128, 64, 32, 1)], 8 * 1 * 4),
        ({"pass_": "dgrad"}, [(128, 64, 32, 1)], 8 * 1),
        ({"pass_": "wgrad"}, [(128, 64, 32, 1), (1, 1), 5], 3 * 2 * 5),  # 288 weights by 96.
    ],
)
def test_blocks_and_waves_of_a_worked_example(changes, arguments, blocks):
    conv = Conv(n=10, c=32, h=10, w=10, k=96, r=3, s=3, pad=1, dtype="fp16", **changes)
    geometry = launched(conv, *arguments)
    assert (geometry.blocks[0], geometry.waves[0]) == (blocks, blocks / 200)


@seeded
@given(convs())
def test_any_problem_has_a_sound_geometry(conv):
    conv = as_cudnn_runs_it(with_resolved_dtype(conv, True))
    small, large = (launched(conv, (side, side, 32, 1)) for side in (32, 128))
    assert 1 <= large.blocks[0] <= small.blocks[0] <= 16 * large.blocks[0]
    assert np.isfinite([*small.inputs[0], *small.terms[0]]).all()


@pytest.mark.parametrize("count", [0, 1, 16, 301])
def test_the_grouped_layers_compute_the_trained_net_whatever_a_pairs_position(count):
    weights, rng = (
        arrays_of("timer", read_model(find_model("H100")).arrays),
        np.random.default_rng(0),
    )
    members, variant_count, width = weights["variants"].shape
    trunk = rng.normal(size=(members, 5, width)).astype(np.float32)
    rows, variants = rng.integers(5, size=count), rng.integers(variant_count, size=count)
    geometry = rng.normal(size=(count, weights["geometry"].shape[1])).astype(np.float32)
    hidden = nets.latency_hidden(weights, trunk[:, rows], variants, geometry, np)
    layers = PairLayers(weights)
    outputs = layers(trunk, rows, variants, geometry)
    np.testing.assert_allclose(
        outputs, hidden @ weights["output"] + weights["output_bias"], atol=1e-3
    )
    states = layers(trunk, rows, variants, geometry, hidden_states=True)
    np.testing.assert_allclose(states, hidden, atol=1e-2)
    assert (layers(trunk, rows[3:], variants[3:], geometry[3:]) == outputs[:, 3:]).all()


def test_slow_variants_widen_an_interval_upwards_and_a_guessed_split_k_both_ways():
    metadata, arrays = read_model(find_model("H100"))
    convs = [sample.conv for sample in generate("random", 150, seed=3)]

    def log_ends(**spreads):
        model = Model(metadata | {"kernels": metadata["kernels"] | {"spreads": spreads}}, arrays)
        cudnn_convs = [as_cudnn_runs_it(conv) for conv in convs]
        found = model.algorithms.estimates(feature_matrix(cudnn_convs, model.peak_rates))
        flat = [estimate for estimates in found for estimate in estimates]
        ends = np.log([(e.time_us / e.low_us, e.high_us / e.time_us) for e in flat])
        return *ends.T, np.array([e.split_k > 1 for e in flat])

    below, above, is_split = log_ends()
    narrower, same, _ = log_ends(down_by_slower=0)
    assert same == pytest.approx(above)
    assert (narrower <= below + 1e-9).all() and (narrower < below / 2).sum() > 5
    for wider, before in zip(
        log_ends(split_k=0.3, sparse_split_k=0.3), (below, above), strict=False
    ):
        assert np.median((wider / before)[is_split]) > 1.5
        assert np.median((wider / before)[~is_split]) == pytest.approx(1)
