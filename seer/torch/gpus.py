"""Open PyTorch's own cuDNN on one GPU, and find the model that proposes engines for it."""

import functools
from typing import NamedTuple

from seer.core.errors import InputError, SeerError
from seer.core.gpu_names import short_name
from seer.cuda import cudnn
from seer.cuda.gpus import find_gpu
from seer.plans.builder import CudnnHandle
from seer.prediction.lookup import choose_model, nearest_model
from seer.prediction.model import Model, Target
from seer.torch import cuda
from seer.torch.shortlist import DynamicShapeCache


class GpuContext(NamedTuple):
    """What a selector holds for each GPU."""

    handle: CudnnHandle
    model: Model | None = None
    """The model that proposes engines: that of this GPU and cuDNN, or else the nearest one."""
    dynamic_cache: DynamicShapeCache | None = None
    """It is None unless the model is exact."""
    why_no_model: str = ""
    """Why there is no exact model, as a clause."""
    is_exact: bool = False
    """Whether the model was measured on this GPU and cuDNN, so that its times can be trusted."""


@functools.cache
def open_handle(device: int) -> CudnnHandle:
    """Return the cuDNN handle that all optimized layers on a device share."""
    pytorch_version = cuda.cudnn_version()
    if not pytorch_version or pytorch_version < 90000:
        raise SeerError("this PyTorch was not built with cuDNN 9")
    if cudnn.library().version_number != pytorch_version:
        raise SeerError(f"seer has loaded cuDNN {cudnn.library().version}, which is not PyTorch's")
    return CudnnHandle(find_gpu(device))


def load_user_model(folder: str) -> Model:
    """Load the model that the user gave as `predictor`, which must rank engines."""
    model = choose_model(None, folder)
    if not model.engines:
        raise InputError(f"the model in {folder} ranks algorithms only: train it anew")
    return model


def open_gpu(device: int, predictor: str | bool) -> GpuContext:
    """Open a GPU, which must be the current device. Raise SeerError if its cuDNN is unusable."""
    handle = open_handle(device)
    if not predictor:
        return GpuContext(handle, why_no_model="the models are switched off")
    target = Target(handle.gpu.name, handle.gpu.capability, handle.library.version)
    try:
        model = load_user_model(predictor) if isinstance(predictor, str) else nearest_model(target)
    except InputError as error:
        return GpuContext(handle, why_no_model=str(error))
    model = model.for_target(target)
    if not model.is_of(target.gpu):
        reason = f"there is no model for the {short_name(target.gpu)}"
        return GpuContext(handle, model, why_no_model=reason)
    if model.proposes_for:
        reason = f"the model is for cuDNN {model.cudnn_version}, not {target.cudnn_version}"
        return GpuContext(handle, model, why_no_model=reason)
    return GpuContext(handle, model, DynamicShapeCache(model), is_exact=True)
