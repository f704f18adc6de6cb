from tests.torch.layout_fakes import device, kernels  # noqa: F401
from tests.torch.regions import *  # noqa: F403
