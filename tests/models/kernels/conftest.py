import pytest

from support.kernels import DTYPES, INVARIANT_SETS, KERNEL_SETS, REFERENCE


@pytest.fixture(params=KERNEL_SETS, ids=str)
def kernel_set(request):
    return request.param


@pytest.fixture(params=INVARIANT_SETS, ids=str)
def invariant_set(request):
    return request.param


@pytest.fixture(params=DTYPES)
def dtype(request):
    return DTYPES[request.param]


@pytest.fixture
def bench(kernel_set, dtype):
    return kernel_set.bench(dtype)


@pytest.fixture
def oracle():
    """The reference kernels in float32."""
    return REFERENCE.bench()
