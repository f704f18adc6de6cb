"""Load and launch seer's depthwise kernels for one problem."""

import ctypes

from seer.core.resources import project_file
from seer.cuda import nvrtc
from seer.cuda.gpus import GpuInfo
from seer.rewrites import direct
from seer.rewrites.direct import Schedule

MAX_NUMBERS = 18


class _Job(ctypes.Structure):
    """The kernels' one argument, which extension.cpp puts together in the same way."""

    _fields_ = (("pointers", ctypes.c_void_p * 5), ("numbers", ctypes.c_int * MAX_NUMBERS))


def source_of(schedule: Schedule) -> str:
    return nvrtc.read_source(project_file(direct.SOURCE), schedule.macros)


class DirectPlan:
    """A schedule with its kernels, on a GPU that must be current. Raises SeerError without them."""

    def __init__(self, schedule: Schedule, gpu: GpuInfo, cuda_major: int) -> None:
        self.schedule = schedule
        module = nvrtc.load(source_of(schedule), gpu.ordinal, gpu.capability, cuda_major)
        self.kernels = [module.kernel(launch.name) for launch in schedule.launches]

    def run(self, x: int, w: int, y: int, workspace: int, stream: int, bias: int = 0) -> None:
        """Enqueue the pass on packed tensors, which are aligned to 16 bytes."""
        job = _Job((x, w, y, bias, workspace), self.schedule.numbers)
        for kernel, (_, grid, block) in zip(self.kernels, self.schedule.launches, strict=True):
            kernel.launch(grid, block, stream, job)
