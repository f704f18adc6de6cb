"""Run the passes of a call on their chosen engines or rewrites."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from seer.core.errors import SeerError
from seer.core.problem import Conv
from seer.cuda.engines import ALIGNMENT
from seer.prediction.rewrites import RewriteEstimate
from seer.torch import cuda, failures, native
from seer.torch.calls import ConvCall
from seer.torch.rewriting.launcher import AnyLauncher
from seer.torch.shortlist import Shortlist

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(eq=False)
class PassChoice:
    """How one problem runs. Without a launcher it falls back to PyTorch, and `reason` says why.

    All routes with this problem share the choice, so they follow when it is refined or fails.
    """

    problem: Conv | None = None
    launcher: AnyLauncher | None = None
    reason: str = ""
    basis: str | None = None
    time_us: float | None = None
    pytorch_us: float | None = None
    gain_us: float = math.inf
    bias_us: float = 0
    """What a bias costs on top, because PyTorch's own kernel would have added it for free."""
    is_provisional: bool = False
    """Whether the choice is made again if its shape recurs."""
    with_bias: bool = False
    """Whether it is for forward calls with a bias alone, and so may fuse that."""
    rewrites: Sequence[RewriteEstimate] = ()
    """The rewrites that are still to be timed against a choice that is otherwise made."""
    deferred: Shortlist | None = None
    """The shortlist that is applied if the size recurs, since its engine must be compiled."""
    may_save: bool = True
    """False once a timing was in doubt, since a later one builds on its winner."""


_NO_PASS = PassChoice()


class ExecutionRoute:
    """The choice for each pass of one module's call, and the means to run them.

    A forward call's pass has the index 0. In a backward call, `dgrad` has 0 and `wgrad` has 1.
    """

    def __init__(
        self,
        call: ConvCall,
        choices: dict[str, PassChoice],
        selector: object = None,
        cacheable: bool = True,
    ) -> None:
        self.call = call
        self.selector = selector
        """The selector that has made the choices, and may refine them."""
        self.choices = choices
        self.cacheable = cacheable
        """False if the next such call must be decided again."""
        self.forward_calls = 0
        """How often the call has been examined outside a backward pass."""
        self.notes: dict[str, str] = {}
        """For each pass, why some of its calls did not run as chosen."""
        self._names = ("fwd", "") if "fwd" in choices else ("dgrad", "wgrad")
        self._first, self._second = (choices.get(name, _NO_PASS) for name in self._names)
        self._memory_format = torch.contiguous_format
        if call.channels_last:
            self._memory_format = CHANNELS_LAST[len(call.input_size)]

    def loses_to_fused_bias(self, choice: PassChoice) -> bool:
        return self.call.has_bias and choice.gain_us < choice.bias_us

    def launchers(self) -> tuple[AnyLauncher | None, AnyLauncher | None]:
        """Return the launcher of each index, or None where PyTorch runs the pass."""
        first = self._first
        return None if self.loses_to_fused_bias(first) else first.launcher, self._second.launcher

    @property
    def uses_seer(self) -> bool:
        return any(self.launchers())

    @property
    def is_provisional(self) -> bool:
        return not self.cacheable or self._first.is_provisional or self._second.is_provisional

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor | None:
        """Return the output, or None if PyTorch has to compute it."""
        return self._run_pass(0, x, w, bias)

    def gradients(self, grad: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Return the gradients of the input and the weight, as far as seer computes them."""
        if self.uses_seer:
            grad = grad.contiguous(memory_format=self._memory_format)
        return self._run_pass(0, w, grad), self._run_pass(1, x, grad)

    def _run_pass(
        self, index: int, first: Tensor, second: Tensor, bias: Tensor | None = None
    ) -> Tensor | None:
        """Run a pass on its two operands, given in the order x, w, y. Return None to fall back."""
        try:
            if launcher := self.launchers()[index]:
                return self._launch(self._names[index], launcher, first, second, bias)
        except Exception as error:
            self.handle_failure(index, error)
        return None

    def _launch(
        self, pass_: str, launcher: AnyLauncher, first: Tensor, second: Tensor, bias: Tensor | None
    ) -> Tensor | None:
        tensors = [item.contiguous(memory_format=self._memory_format) for item in (first, second)]
        if bias is not None and launcher.adds_bias:
            tensors, bias = [*tensors, bias.contiguous()], None
        if any(item.data_ptr() % ALIGNMENT for item in tensors):
            self.notes[pass_] = f"PyTorch ran calls on tensors not aligned to {ALIGNMENT} bytes"
            return None
        with cuda.on_device(self.call.device):
            result = cuda.empty(*launcher.result_layout, self.call.dtype)
            tensors.insert(launcher.result_index, result)
            launcher(*tensors)
        return result if bias is None else native.add_bias(result, bias)

    def handle_failure(self, index: int, error: Exception) -> None:
        """Leave a pass to PyTorch for good, unless memory ran out, which may be temporary."""
        name = self._names[index]
        if isinstance(error, torch.OutOfMemoryError):
            self.notes[name] = "PyTorch ran calls that found no memory for a workspace or a tensor"
            return
        reason = str(error) if isinstance(error, SeerError) else failures.report(error)
        if choice := self.choices.get(name):
            choice.launcher, choice.reason = None, reason
