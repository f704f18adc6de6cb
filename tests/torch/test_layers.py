"""Tests that an optimized model stays an ordinary one, which can be changed, saved and copied."""

import copy
import gc
import subprocess
import sys
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import seer.torch
from seer.torch.calls import looks_channels_last
from tests.torch.behaviour import LAYERS, saved_and_loaded
from tests.torch.checks import assert_close, plain_and_optimized, reasons, seer_engines, step


class Causal(nn.Conv1d):
    def forward(self, x):
        return super().forward(nn.functional.pad(x, (2, 0)))


class CustomForward(nn.Conv1d):
    def forward(self, x):
        return nn.functional.conv1d(x, self.weight.tanh())


def network():
    return nn.Sequential(
        *(nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8), Causal(8, 8, 3), CustomForward(8, 8, 1)),
        parametrizations.weight_norm(nn.Conv1d(8, 8, 3)),
        parametrizations.spectral_norm(nn.ConvTranspose1d(8, 8, 3)),
    )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_on_a_cpu_every_bit_is_pytorchs(name):
    make, size = LAYERS[name]
    plain, optimized = plain_and_optimized(make(), measure=3)
    x = torch.randn(size)
    for _ in range(2):
        assert all(map(torch.equal, step(optimized, x), step(plain, x)))
    assert reasons(optimized) == "seer has seen no call of it on a GPU"


def test_a_cpu_gets_no_warning_and_no_file(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        seer.torch.optimize(network(), measure=3)(torch.randn(2, 8, 20))
    assert not list(tmp_path.iterdir())


def test_the_model_stays_as_it_is_and_restore_leaves_no_trace():
    model = network()
    layers, parameters = list(model), list(model.parameters())
    keys, text, fields = list(model.state_dict()), repr(model), [set(vars(m)) for m in model]
    classes, called = [type(layer) for layer in model], []
    model[0].register_forward_hook(lambda *_: called.append(1))

    assert seer.torch.optimize(seer.torch.optimize(model), dynamic=True) is model
    assert list(model) == layers
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert (list(model.state_dict()), repr(model)) == (keys, text)
    assert [type(layer) for layer in model] == classes
    model(torch.randn(2, 8, 20))
    assert called == [1]
    network().load_state_dict(model.state_dict())

    assert seer.torch.restore(model) is model
    assert [set(vars(layer)) for layer in model] == fields
    assert {row.reason for row in seer.torch.summary(model).rows} == {"it is not optimized"}


def test_subclasses_and_parametrized_layers_are_taken(fake):
    plain, optimized = plain_and_optimized(network(), dynamic=True)
    x = torch.randn(4, 8, 200)
    for _ in range(2):  # Spectral norm moves on at each reading of the weight.
        assert_close([optimized(x)], [plain(x)], 1e-5)
    rows = seer.torch.summary(optimized).rows
    assert {row.layer for row in rows if row.candidate != "pytorch"} == {"0", "2", "3", "4", "5"}
    assert {row.reason for row in seer.torch.summary(plain).rows} == {"it is not optimized"}


def test_parametrizations_can_come_and_go(fake):
    layer = seer.torch.optimize(parametrizations.weight_norm(nn.Conv1d(8, 8, 3)), dynamic=True)
    x = torch.randn(4, 8, 200)
    expected = copy.deepcopy(layer)(x)
    parametrize.remove_parametrizations(layer, "weight")
    assert_close([layer(x)], [expected])
    assert "fwd" in seer_engines(layer)
    seer.torch.restore(parametrizations.weight_norm(layer))
    assert type(parametrize.remove_parametrizations(layer, "weight")) is nn.Conv1d


def test_a_lazy_layer_stays_optimized(fake):
    layer = seer.torch.optimize(nn.LazyConv2d(8, 3), dynamic=True)
    layer(torch.randn(4, 8, 20, 20))
    assert "fwd" in seer_engines(layer)
    assert type(seer.torch.restore(layer)) is nn.Conv2d


def test_a_saved_model_keeps_its_settings_and_opens_in_another_process(tmp_path):
    model = nn.Sequential(nn.Conv1d(8, 8, 3), Causal(8, 8, 3))
    seer.torch.optimize(model, workspace="1MiB", picks=False)
    loaded = saved_and_loaded(model)
    assert loaded[0]._seer.selector is loaded[1]._seer.selector
    assert loaded[1]._seer.selector.options == model[1]._seer.selector.options
    assert type(seer.torch.restore(loaded)[1]) is Causal

    torch.save(model[0], tmp_path / "layer.pt")
    code = "import torch; print(torch.load('layer.pt', weights_only=False)(torch.ones(8, 5)).shape)"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "torch.Size([8, 3])\n", done.stderr


def test_a_layer_saved_by_the_first_release_is_rebuilt_from_these_arguments():
    from seer.torch.swap import revived

    options = {"measure": 3, "dynamic": False, "workspace": 0, "picks": True, "predictor": False}
    layer = revived(nn.Conv2d, options)
    layer.__setstate__(nn.Conv2d(2, 3, 1).__getstate__())
    assert layer(torch.ones(2, 4, 4)).shape == (3, 4, 4)
    assert layer._seer.selector.options._asdict().items() >= options.items()
    assert set(vars(seer.torch.restore(layer))) == set(vars(nn.Conv2d(2, 3, 1)))


def test_a_whole_model_saved_by_the_first_release_loads_and_runs_on_seers_engines(fake):
    """The file has an optimized model, an input and its output, and must never be rewritten."""
    saved = torch.load(Path(__file__).with_name("saved_by_first_release.pt"), weights_only=False)
    model = saved["model"]
    assert_close([model(saved["input"])], [saved["output"]])
    options = model[0]._seer.selector.options
    assert options[:4] == (0, True, 64 << 20, False)
    plain, x = seer.torch.restore(copy.deepcopy(model)), torch.randn(4, 8, 20, 20)
    assert [type(layer) for layer in plain] == [nn.Conv2d, nn.ReLU, nn.ConvTranspose2d]
    assert_close(step(model, x), step(plain, x))
    rows = seer.torch.summary(model).rows
    assert {row.layer for row in rows if row.candidate != "pytorch"} == {"0", "2"}


def test_a_whole_model_saved_before_layouts_and_rewrites_gets_their_defaults(fake):
    """Like the file above, this one must never be rewritten."""
    saved = torch.load(Path(__file__).with_name("saved_with_six_options.pt"), weights_only=False)
    model = saved["model"]
    assert_close([model(saved["input"])], [saved["output"]])
    assert model[0]._seer.selector.options[:8] == (
        0,
        True,
        64 << 20,
        False,
        True,
        False,
        True,
        True,
    )
    step(model, torch.randn(4, 8, 20, 20))
    assert set(seer_engines(model)) == {"fwd", "dgrad", "wgrad"}


def test_compiling_on_a_cpu_gives_one_plain_graph():
    torch.compiler.reset()
    plain, optimized = plain_and_optimized(network().eval())
    x = torch.randn(2, 8, 20)
    assert_close(
        [torch.compile(optimized, backend="aot_eager", fullgraph=True)(x)], [plain(x)], 1e-6
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"measure": -1}, "measure must be"),
        ({"measure": True}, "such as 3"),
        ({"measure": "3"}, "measure must be"),
        ({"dynamic": "yes"}, "dynamic must be"),
        ({"workspace": "lots"}, "not a size"),
        ({"workspace": -1}, "workspace must be"),
        ({"picks": 3}, "picks must be a path"),
        ({"picks": "."}, "is not a file"),
        ({"picks": __file__}, "line 1: this is not a pick"),
        ({"predictor": "."}, "not a model's folder"),
    ],
)
def test_bad_settings_are_refused_before_anything_changes(settings, words):
    layer = nn.Conv2d(1, 1, 1)
    with pytest.raises(seer.InputError, match=words):
        seer.torch.optimize(layer, **settings)
    assert reasons(layer) == "it is not optimized"


def test_only_modules_are_taken():
    with pytest.raises(seer.InputError, match=r"torch\.nn\.Module"):
        seer.torch.optimize(torch.conv2d)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.data(), st.integers(4, 5))
def test_the_layout_is_read_as_pytorch_reads_it(data, axes):
    sizes = data.draw(st.lists(st.integers(1, 3), min_size=axes, max_size=axes))
    last = [0, *range(2, axes), 1]
    order = data.draw(st.just(last) | st.permutations(range(axes)))
    cut = [slice(None, None, data.draw(st.integers(1, 2))) for _ in sizes]
    x = torch.empty_permuted(sizes, order)[tuple(cut)]
    layout = torch.channels_last if axes == 4 else torch.channels_last_3d
    expected = torch.ops.aten.is_strides_like_format(x, layout)
    assert looks_channels_last(x.shape, x.stride()) == expected


def test_a_function_mode_sees_the_convolution(fake):
    seen = []

    class Observer(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **keywords or {})

    layer, x = seer.torch.optimize(nn.Conv2d(8, 8, 3), dynamic=True), torch.randn(4, 8, 20, 20)
    with torch.device("cpu"):
        layer(x)
    assert len(fake.state.executed) == 1
    with Observer():
        layer(x)
    assert torch.conv2d in seen


def test_a_layer_parametrized_afterwards_can_be_copied():
    layer = parametrizations.weight_norm(seer.torch.optimize(nn.Conv1d(2, 2, 1)))
    x = torch.randn(1, 2, 4)
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))
    assert torch.equal(copy.deepcopy(seer.torch.restore(layer))(x), layer(x))


@pytest.mark.filterwarnings("ignore")
def test_fusing_and_quantization_need_no_restore(fake):
    from torch.ao import quantization

    layers = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    plain, optimized = plain_and_optimized(model, dynamic=True)
    x, fused = torch.randn(4, 8, 20, 20), quantization.fuse_modules(optimized, ["1", "2", "3"])
    assert_close([fused(x)], [plain(x)])
    assert "fwd" in seer_engines(fused)
    fused.qconfig = quantization.get_default_qconfig()
    (observed := quantization.prepare(fused))(x)
    assert_close([quantization.convert(observed)(x)], [plain(x)], 0.1)


def test_autocast_casts_a_weight_once(fake):
    layer, x = seer.torch.optimize(nn.Conv2d(8, 8, 3), dynamic=True), torch.randn(4, 8, 20, 20)
    with torch.autocast("cpu", torch.bfloat16):
        first, second = (layer(x).grad_fn._saved_weight for _ in range(2))
    assert first.data_ptr() == second.data_ptr() and len(fake.state.executed) == 2


def test_a_traced_graph_can_be_optimized_saved_and_copied(fake):
    plain = torch.fx.symbolic_trace(nn.Sequential(nn.Conv1d(8, 8, 3), CustomForward(8, 8, 1)))
    plain, optimized = plain_and_optimized(plain, dynamic=True)
    x = torch.randn(4, 8, 200)
    for model in (optimized, copy.deepcopy(optimized), saved_and_loaded(optimized)):
        assert_close(step(model, x), step(plain, x))
        assert "wgrad" in seer_engines(model)


def test_a_deleted_model_frees_its_weights_at_once(fake):
    layer = seer.torch.optimize(nn.Conv2d(8, 8, 3), dynamic=True)
    for _ in range(3):
        step(layer, torch.randn(4, 8, 20, 20))
    weight = weakref.ref(layer.weight)
    gc.disable()
    try:
        del layer
        assert weight() is None
    finally:
        gc.enable()


def test_layers_that_the_compiler_passes_over_run_eagerly(fake):
    torch.compiler.reset()
    layers = seer.torch.optimize(nn.ModuleList(nn.Conv1d(8, 8, 3) for _ in range(4)), dynamic=True)
    graphs = []

    def loop(x):
        for layer in layers:
            x = layer(x)
            torch._dynamo.graph_break()
        return x

    torch.compile(loop, backend=lambda graph, _: graphs.append(graph) or graph)(
        torch.randn(4, 8, 200)
    )
    assert (len(graphs), len(fake.state.executed)) == (0, 4)
