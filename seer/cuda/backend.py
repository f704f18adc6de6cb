"""Descriptors of cuDNN's backend API, and the enumeration values that seer uses."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_bool, c_float, c_int, c_int64, c_void_p
from enum import IntEnum
from typing import Any, NamedTuple, Self

from seer.cuda.cudnn import library


class DescriptorType(IntEnum):
    """The values of `CUDNN_BACKEND_<name>_DESCRIPTOR`."""

    POINTWISE = 0
    CONVOLUTION = 1
    ENGINE = 2
    ENGINECFG = 3
    ENGINEHEUR = 4
    EXECUTION_PLAN = 5
    KNOB_CHOICE = 7
    OPERATION_CONVOLUTION_FORWARD = 10
    OPERATION_CONVOLUTION_BACKWARD_FILTER = 11
    OPERATION_CONVOLUTION_BACKWARD_DATA = 12
    OPERATION_POINTWISE = 13
    OPERATIONGRAPH = 15
    VARIANT_PACK = 16
    TENSOR = 17


class ValueType(NamedTuple):
    """The value of a `CUDNN_TYPE_<name>`, and the C type that goes with it."""

    number: int
    ctype: Any


HANDLE = ValueType(0, c_void_p)
DATA_TYPE = ValueType(1, c_int)
BOOLEAN = ValueType(2, c_bool)
INT64 = ValueType(3, c_int64)
FLOAT = ValueType(4, c_float)
VOID_PTR = ValueType(6, c_void_p)
CONVOLUTION_MODE = ValueType(7, c_int)
HEUR_MODE = ValueType(8, c_int)
KNOB_TYPE = ValueType(9, c_int)
NUMERICAL_NOTE = ValueType(11, c_int)
POINTWISE_MODE = ValueType(14, c_int)
BACKEND_DESCRIPTOR = ValueType(15, c_void_p)
BEHAVIOR_NOTE = ValueType(19, c_int)

ATTRIBUTES = {
    "POINTWISE_MODE": (0, POINTWISE_MODE),
    "POINTWISE_MATH_PREC": (1, DATA_TYPE),
    "CONVOLUTION_COMP_TYPE": (100, DATA_TYPE),
    "CONVOLUTION_CONV_MODE": (101, CONVOLUTION_MODE),
    "CONVOLUTION_DILATIONS": (102, INT64),
    "CONVOLUTION_FILTER_STRIDES": (103, INT64),
    "CONVOLUTION_POST_PADDINGS": (104, INT64),
    "CONVOLUTION_PRE_PADDINGS": (105, INT64),
    "CONVOLUTION_SPATIAL_DIMS": (106, INT64),
    "ENGINEHEUR_MODE": (200, HEUR_MODE),
    "ENGINEHEUR_OPERATION_GRAPH": (201, BACKEND_DESCRIPTOR),
    "ENGINEHEUR_RESULTS": (202, BACKEND_DESCRIPTOR),
    "ENGINECFG_ENGINE": (300, BACKEND_DESCRIPTOR),
    "ENGINECFG_KNOB_CHOICES": (302, BACKEND_DESCRIPTOR),
    "EXECUTION_PLAN_HANDLE": (400, HANDLE),
    "EXECUTION_PLAN_ENGINE_CONFIG": (401, BACKEND_DESCRIPTOR),
    "EXECUTION_PLAN_WORKSPACE_SIZE": (402, INT64),
    "KNOB_CHOICE_KNOB_TYPE": (600, KNOB_TYPE),
    "KNOB_CHOICE_KNOB_VALUE": (601, INT64),
    "OPERATION_CONVOLUTION_FORWARD_ALPHA": (700, FLOAT),
    "OPERATION_CONVOLUTION_FORWARD_BETA": (701, FLOAT),
    "OPERATION_CONVOLUTION_FORWARD_CONV_DESC": (702, BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_FORWARD_W": (703, BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_FORWARD_X": (704, BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_FORWARD_Y": (705, BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_DATA_ALPHA": (706, FLOAT),
    "OPERATION_CONVOLUTION_BWD_DATA_BETA": (707, FLOAT),
    "OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC": (708, BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_DATA_W": (709, BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_DATA_DX": (710, BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_DATA_DY": (711, BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_FILTER_ALPHA": (712, FLOAT),
    "OPERATION_CONVOLUTION_BWD_FILTER_BETA": (713, FLOAT),
    "OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC": (714, BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_FILTER_DW": (715, BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_FILTER_X": (716, BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_FILTER_DY": (717, BACKEND_DESCRIPTOR),
    "OPERATION_POINTWISE_PW_DESCRIPTOR": (750, BACKEND_DESCRIPTOR),
    "OPERATION_POINTWISE_XDESC": (751, BACKEND_DESCRIPTOR),
    "OPERATION_POINTWISE_BDESC": (752, BACKEND_DESCRIPTOR),
    "OPERATION_POINTWISE_YDESC": (753, BACKEND_DESCRIPTOR),
    "OPERATIONGRAPH_HANDLE": (800, HANDLE),
    "OPERATIONGRAPH_OPS": (801, BACKEND_DESCRIPTOR),
    "TENSOR_BYTE_ALIGNMENT": (900, INT64),
    "TENSOR_DATA_TYPE": (901, DATA_TYPE),
    "TENSOR_DIMENSIONS": (902, INT64),
    "TENSOR_STRIDES": (903, INT64),
    "TENSOR_UNIQUE_ID": (906, INT64),
    "TENSOR_IS_VIRTUAL": (907, BOOLEAN),
    "VARIANT_PACK_UNIQUE_IDS": (1000, INT64),
    "VARIANT_PACK_DATA_POINTERS": (1001, VOID_PTR),
    "VARIANT_PACK_WORKSPACE": (1003, VOID_PTR),
    "ENGINE_OPERATION_GRAPH": (1300, BACKEND_DESCRIPTOR),
    "ENGINE_GLOBAL_INDEX": (1301, INT64),
    "ENGINE_NUMERICAL_NOTE": (1303, NUMERICAL_NOTE),
    "ENGINE_BEHAVIOR_NOTE": (1305, BEHAVIOR_NOTE),
}
"""The value of each `CUDNN_ATTR_<name>`, and the type of that attribute."""


class Descriptor:
    """A `cudnnBackendDescriptor_t`, which keeps the descriptors that it refers to alive."""

    # Thousands live as long as their plans, and each object hastens a full garbage collection.
    __slots__ = ("_children", "_destroy", "pointer")

    def __init__(self, kind: DescriptorType) -> None:
        self.pointer = 0
        self._destroy = library().cudnnBackendDestroyDescriptor
        self._children: tuple[Descriptor, ...] = ()
        pointer = c_void_p()
        library().cudnnBackendCreateDescriptor(kind, byref(pointer))
        self.pointer = pointer.value or 0

    def __del__(self) -> None:
        if self.pointer:
            self._destroy(self.pointer)

    @classmethod
    def finalized(cls, kind: DescriptorType, **attributes: Any) -> Self:
        """Create a descriptor, set the given attributes, and finalize it."""
        descriptor = cls(kind)
        for name, values in attributes.items():
            descriptor.set(name, values if isinstance(values, list | tuple) else (values,))
        library().cudnnBackendFinalize(descriptor.pointer)
        return descriptor

    def set(self, attribute: str, values: Sequence[Any]) -> None:
        number, value_type = ATTRIBUTES[attribute]
        if value_type is BACKEND_DESCRIPTOR:
            self._children += tuple(values)
            values = [child.pointer for child in values]
        array = (value_type.ctype * len(values))(*values)
        library().cudnnBackendSetAttribute(
            self.pointer, number, value_type.number, len(values), array
        )

    def _get(self, attribute: str, capacity: int, array: ctypes.Array[Any] | None) -> int:
        number, value_type = ATTRIBUTES[attribute]
        count = c_int64()
        library().cudnnBackendGetAttribute(
            self.pointer, number, value_type.number, capacity, byref(count), array
        )
        return count.value

    def count(self, attribute: str) -> int:
        """Return the number of elements that an attribute holds."""
        return self._get(attribute, 0, None)

    def numbers(self, attribute: str, capacity: int = 1) -> list[int]:
        """Return up to `capacity` elements of an integer or enumeration attribute."""
        array = (ATTRIBUTES[attribute][1].ctype * capacity)()
        return list(array[: self._get(attribute, capacity, array)])

    def fill(self, attribute: str, targets: list["Descriptor"]) -> list["Descriptor"]:
        """Read an attribute into preallocated descriptors, and return those that were filled."""
        array = (c_void_p * len(targets))(*[target.pointer for target in targets])
        return targets[: self._get(attribute, len(targets), array)]
