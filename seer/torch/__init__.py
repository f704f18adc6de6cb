"""Run PyTorch's convolutions on faster cuDNN engines.

    model = seer.torch.optimize(model)

A *pass* is a layer's forward (`fwd`), its input gradient (`dgrad`) or its weight gradient
(`wgrad`). A *problem* is one pass at one shape, and a *pick* is the engine chosen for it. A pass
that seer does not run *falls back* to PyTorch, as does any pass in which seer itself fails. A
*route* says, for each pass of a call, whether a cuDNN plan or PyTorch runs it.

A call goes through these modules, in this order:

- `registration` puts seer's kernels into PyTorch's dispatcher. Those of extension.cpp (`extension`)
  handle repeated calls in C++, and pass the others to `kernels`.
- `dispatch` looks the call up (`operands`, `calls`, `history`), and finds the module that made
  it (`ownership`).
- `selector` makes the route of a new shape: from the pick file, from the model's predictions
  (`shortlist`), or by timing engines (`autotuner`).
- `passes` runs each pass of the route on its cuDNN plan (`launcher`). `native` is PyTorch's side.

Add a rule about which engines are worth running to `shortlist`, an argument of `optimize` to
`options`, and any private name of PyTorch to `seer.core.torch_private`.
"""

from typing import Any, TypeVar

from seer.core.errors import InputError, SeerError, quoted, require

if (_version := require("torch", "torch").__version__) < (2, 9):
    raise SeerError(f"seer.torch needs PyTorch 2.9 or later, and this is {_version}")

from torch import nn

from seer.torch import ownership
from seer.torch.options import OptimizeOptions, PathOption, checked_options
from seer.torch.report import Summary, summarize
from seer.torch.selector import EngineSelector
from seer.torch.verification import Verification, compare

__all__ = ["disable", "enable", "optimize", "restore", "summary", "verify"]

M = TypeVar("M", bound=nn.Module)


def _checked_module(model: M) -> M:
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not {quoted(model)}")
    return model


def _selector(options: OptimizeOptions) -> EngineSelector:
    selector = EngineSelector(options)
    selector.check_files()
    return selector


def optimize(
    model: M,
    *,
    measure: int | None = None,
    dynamic: bool = False,
    workspace: int | str | None = None,
    picks: PathOption = None,
    predictor: PathOption = None,
    replay: bool = True,
    layouts: bool = True,
    rewrites: bool = True,
) -> M:
    """Let seer choose the engines of all of a model's convolutions, in place, and return it.

    By default, engines are timed only where no model of this GPU and cuDNN has an answer.
    `measure` is a number of predicted engines to time for every new shape, or 0 to time nothing.
    `dynamic` is for inputs whose size keeps changing. `workspace` is a limit in bytes, or a size
    such as "256MiB". `picks` is the file of measured winners, and `predictor` the folder of your
    own seer model; False switches either off. `replay` lets calls that launch many kernels run as
    CUDA graphs. A second call replaces the settings of the first.
    """
    modules = _checked_module(model).modules()
    options = checked_options(
        measure, dynamic, workspace, picks, predictor, replay, layouts, rewrites
    )
    ownership.add_tags(modules, _selector(options))
    return model


def restore(model: M) -> M:
    """Undo `optimize`, in place, and return the model."""
    ownership.remove_tags(_checked_module(model).modules())
    return model


def enable(
    *,
    measure: int | None = None,
    dynamic: bool = False,
    workspace: int | str | None = None,
    picks: PathOption = None,
    predictor: PathOption = None,
    replay: bool = True,
    layouts: bool = True,
    rewrites: bool = True,
) -> None:
    """Let seer choose the engines of every convolution in the process.

    The options are those of `optimize`. A model that went through `optimize` keeps its own.
    """
    options = checked_options(
        measure, dynamic, workspace, picks, predictor, replay, layouts, rewrites
    )
    ownership.cover_process(_selector(options))


def disable() -> None:
    """Undo `enable`. Models that went through `optimize` stay optimized."""
    ownership.cover_process(None)


def summary(model: nn.Module | None = None) -> Summary:
    """Report which engine has run each pass of each layer, and why. Print it or read its `rows`.

    Without a model, it reports all that `enable` has covered.
    """
    return summarize(None if model is None else _checked_module(model))


def verify(model: nn.Module, inputs: Any) -> Verification:
    """Run a model with and without seer, and compare outputs, gradients and step times.

    `inputs` is a tensor, a tuple of arguments or a dict of keywords. The step runs under the
    caller's autocast and gradient mode, and leaves the model as it was. A model that seer does not
    cover yet is tried with the default options.
    """
    if any(map(ownership.is_covered, _checked_module(model).modules())):
        return compare(model, inputs)
    try:
        return compare(optimize(model), inputs)
    finally:
        restore(model)
