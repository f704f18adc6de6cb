"""The classes that optimized layers have, and changing a layer's class in place.

The class is all that changes, so parameters, hooks and every reference to a layer stay valid.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled, nn
from torch._C import (
    _get_cudnn_benchmark,
    _get_cudnn_deterministic,
    _get_deterministic_algorithms,
    _get_fp32_precision_getter,
)
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.parametrize import is_parametrized

from seer.torch.calls import Geometry
from seer.torch.chooser import Chooser
from seer.torch.native import no_search
from seer.torch.options import Options
from seer.torch.routing import Router

KINDS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)
_FUNCTIONS = (
    *(torch.conv1d, torch.conv2d, torch.conv3d),
    *(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
)

_revived_choosers: weakref.WeakValueDictionary[Options, Chooser] = weakref.WeakValueDictionary()


def _quick_key(input: Tensor, weight: Tensor) -> Hashable:
    """For the calls that stay with PyTorch. Staying is never wrong, so this leaves out whatever
    seldom changes.
    """
    if type(input) is not Tensor or input.is_nested:
        return None
    return (
        input.shape,
        input.stride(),
        input.dtype,
        input.is_cuda,
        is_grad_enabled() and (input.requires_grad, weight.requires_grad),
        is_autocast_enabled(),
        _get_fp32_precision_getter("cuda", "conv"),
        _get_cudnn_deterministic() or _get_deterministic_algorithms(),
    )


class Optimized:
    """Comes before PyTorch's class, and after any subclass of the user's."""

    _seer: Router
    _seer_plain: ClassVar[type]
    _seer_axes: ClassVar[int]

    def _seer_convolve(
        self: Any, x: Tensor, w: Tensor, bias: Tensor | None, extra: Any, quick: Hashable
    ) -> Tensor | None:
        """None if the call is PyTorch's. `extra` goes to `_seer_prepared`."""
        router, axes = self._seer, self._seer_axes
        compiling = is_dynamo_compiling()
        if not compiling and router.obstacle(x, w, bias, quick):
            return None
        batched = x.dim() == axes + 2
        if not batched and x.dim() != axes + 1:
            return None
        x, padding, output_padding = self._seer_prepared(x, w, extra)
        x = x if batched else x.unsqueeze(0)
        geometry = Geometry(
            *(_axes(self.stride, axes), padding, _axes(self.dilation, axes)),
            *(self.transposed, output_padding, self.groups),
        )
        if compiling:
            y = router.compiling(x, w, bias, geometry)
        else:
            y = router.convolve(x, w, bias, geometry, quick)
        return y if y is None or batched else y.squeeze(0)  # type: ignore[no-any-return]

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        state = self.__getstate__()
        options = state.pop("_seer").chooser.options  # type: ignore[attr-defined]
        return revived, (self._seer_plain, options._asdict()), state

    def __copy__(self) -> Any:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(self.__getstate__(), memo))  # type: ignore[call-overload]
        return twin

    def __prepare_scriptable__(self) -> Any:
        twin = self.__copy__()
        release(twin)
        return twin


def _axes(value: Any, axes: int) -> tuple[int, ...]:
    """Users also assign a number or a list to a layer's stride, padding or dilation."""
    if type(value) is tuple and len(value) == axes:
        return value
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * axes if len(values) == 1 else values


class _Direct(Optimized):
    def forward(self: Any, input: Tensor) -> Any:
        # On a network that waits for the host, each microsecond here costs 1%. Reading the
        # parameters as attributes, as PyTorch does, takes longer than these checks.
        own, router = self._parameters, self._seer
        if "weight" not in own or "bias" not in own:
            return self._conv_forward(input, self.weight, self.bias)
        if (
            not is_dynamo_compiling()
            and router.parked > 0
            and type(input) is Tensor
            and input.shape == router.parked_size
            and not (_get_cudnn_benchmark() or no_search.found_on)
            and self.padding_mode == "zeros"
        ):
            router.parked -= 1
            weight, bias, stride, padding = own["weight"], own["bias"], self.stride, self.padding
            return self._seer_function(
                input, weight, bias, stride, padding, self.dilation, self.groups
            )
        return self._conv_forward(input, own["weight"], own["bias"])

    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        if is_dynamo_compiling():
            y = self._seer_convolve(input, weight, bias, None, None)
            return super()._conv_forward(input, weight, bias) if y is None else y  # type: ignore[misc]
        quick = _quick_key(input, weight)
        searching = _get_cudnn_benchmark() or no_search.found_on
        if quick and not searching and quick in self._seer.staying:
            if self.padding_mode != "zeros":
                return super()._conv_forward(input, weight, bias)  # type: ignore[misc]
            if type(self)._conv_forward is _Direct._conv_forward:
                self._seer.stayed(input.shape)
            return self._seer_function(
                input, weight, bias, self.stride, self.padding, self.dilation, self.groups
            )
        y = self._seer_convolve(input, weight, bias, None, quick)
        if y is not None:
            return y
        with no_search:
            return super()._conv_forward(input, weight, bias)  # type: ignore[misc]

    def _seer_prepared(self: Any, x: Tensor, w: Tensor, _: None) -> tuple[Any, ...]:
        """The input with any padding that cuDNN cannot do, what is left, and the output's."""
        axes, padding = self._seer_axes, self.padding
        none = (0,) * axes
        if self.padding_mode != "zeros":
            sides = self._reversed_padding_repeated_twice
            return nn.functional.pad(x, sides, mode=self.padding_mode), none, none
        if not isinstance(padding, str):
            return x, _axes(padding, axes), none
        if padding == "valid":
            return x, none, none
        steps = _axes(self.dilation, axes)
        totals = [step * (size - 1) for step, size in zip(steps, w.shape[2:], strict=True)]
        if any(total % 2 for total in totals):
            x = nn.functional.pad(x, [side for total in totals[::-1] for side in (0, total % 2)])
        return x, tuple([total // 2 for total in totals]), none


class _Transposed(Optimized):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Any:
        if is_dynamo_compiling():
            y = self._seer_convolve(input, self.weight, self.bias, output_size, None)
            return super().forward(input, output_size) if y is None else y  # type: ignore[misc]
        # A parametrized weight is computed anew at each reading, and may change as it is.
        weight, bias = self.weight, self.bias
        quick = _quick_key(input, weight)
        searching = _get_cudnn_benchmark() or no_search.found_on
        if self.padding_mode != "zeros":
            return super().forward(input, output_size)  # type: ignore[misc]
        if quick and not searching and quick in self._seer.staying:
            return self._seer_plainly(input, weight, bias, output_size)
        y = self._seer_convolve(input, weight, bias, output_size, quick)
        if y is not None:
            return y
        with no_search:
            return self._seer_plainly(input, weight, bias, output_size)

    def _seer_output_padding(self: Any, x: Tensor, output_size: list[int] | None) -> Any:
        sizes = (self.stride, self.padding, self.kernel_size, self._seer_axes, self.dilation)
        return self._output_padding(x, output_size, *sizes)

    def _seer_plainly(
        self: Any, x: Tensor, w: Tensor, bias: Tensor | None, output_size: list[int] | None
    ) -> Tensor:
        extra = self._seer_output_padding(x, output_size)
        return self._seer_function(  # type: ignore[no-any-return]
            x, w, bias, self.stride, self.padding, extra, self.groups, self.dilation
        )

    def _seer_prepared(
        self: Any, x: Tensor, w: Tensor, output_size: list[int] | None
    ) -> tuple[Any, ...]:
        extra = self._seer_output_padding(x, output_size)
        return x, _axes(self.padding, self._seer_axes), _axes(extra, self._seer_axes)


@functools.cache
def _optimized_class(plain: type) -> type:
    kind = next(kind for kind in KINDS if issubclass(plain, kind))
    fields: dict[str, Any] = {"_seer_plain": plain, "__module__": __name__}
    if plain is not kind:
        if becomes := getattr(plain, "cls_to_become", None):  # A lazy layer.
            fields["cls_to_become"] = _optimized_class(becomes)
        return type(plain.__name__, (plain, _optimized_class(kind)), fields)
    transposed, place = divmod(KINDS.index(kind), 3)
    mixin = _Transposed if transposed else _Direct
    fields |= {"_seer_axes": place + 1, "_seer_function": _FUNCTIONS[KINDS.index(kind)]}
    return type(kind.__name__, (mixin, kind), fields)


def _change_class(layer: nn.Module, change: Callable[[Any], type]) -> None:
    own = type(layer)
    if is_parametrized(layer):
        # Its class is made for it alone, and PyTorch relies on that being the outermost.
        layer.__class__ = type(own.__name__, (change(own.__bases__[0]),), dict(vars(own)))
    else:
        layer.__class__ = change(own)


def adopt(layer: nn.Module, chooser: Chooser) -> None:
    if not isinstance(layer, Optimized):
        _change_class(layer, _optimized_class)
    layer.__dict__["_seer"] = Router(chooser)


def release(layer: nn.Module) -> None:
    _change_class(layer, lambda optimized: optimized._seer_plain)
    del layer.__dict__["_seer"]


def revived(plain: Any, options: dict[str, Any]) -> nn.Module:
    """Models saved with `torch.save` name this function, so it keeps its place and arguments."""
    settings = Options(**options)
    layer: nn.Module = object.__new__(_optimized_class(plain))
    layer.__dict__["_seer"] = Router(_revived_choosers.setdefault(settings, Chooser(settings)))
    return layer
