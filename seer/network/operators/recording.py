"""Record the operators that PyTorch calls, in the same way for real and for fake tensors."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from seer.core.torch_private import storage_address
from seer.core.torch_tensors import tensors_in


class OpRecorder:
    """A list of calls as JSON, each `[name, arguments, keyword arguments, results]`.

    A tensor is `{"t": [dtype, sizes, strides, storage, offset]}`. Tensors that share memory have
    the same storage id.
    """

    def __init__(self) -> None:
        self.calls: list[list[Any]] = []
        self._storages: dict[int, int] = {}
        self._next_id = itertools.count()

    def add(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
    ) -> list[Tensor]:
        """Record a call, and return the results that it allocated new memory for."""
        named = {name: self._to_json(value) for name, value in kwargs.items()}
        call = [function.name().removeprefix("aten::"), self._to_json(args), named]
        arguments = {storage_address(tensor) for tensor in tensors_in([args, kwargs])}
        allocated = {storage_address(tensor): tensor for tensor in tensors_in(result)}
        allocated = {
            address: tensor for address, tensor in allocated.items() if address not in arguments
        }
        # A new storage may have the address of one that is gone.
        self._storages.update({address: next(self._next_id) for address in allocated})
        self.calls.append([*call, [self._to_json(tensor) for tensor in tensors_in(result)]])
        return list(allocated.values())

    def storage_id(self, tensor: Tensor) -> int:
        if (address := storage_address(tensor)) not in self._storages:
            self._storages[address] = next(self._next_id)
        return self._storages[address]

    def forget(self, address: int) -> None:
        """Note that a storage is gone. A constant, which no call allocates, may get its address."""
        self._storages.pop(address, None)

    def _to_json(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            dtype = str(value.dtype).removeprefix("torch.")
            position = self.storage_id(value), value.storage_offset()
            return {"t": [dtype, list(value.shape), list(value.stride()), *position]}
        if isinstance(value, list | tuple | torch.Size):
            return [self._to_json(item) for item in value]
        if value is None or isinstance(value, bool | int | float):
            return value
        return str(value).removeprefix("torch.")[:40]
