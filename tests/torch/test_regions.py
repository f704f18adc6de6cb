import pytest

from tests.torch.regions import *  # noqa: F403


@pytest.fixture
def device(fake):
    return "cpu"


@pytest.fixture
def kernels():
    return "python"
