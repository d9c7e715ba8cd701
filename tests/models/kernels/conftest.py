import pytest

from support.kernels import DTYPES, INVARIANT_SETS, KERNEL_SETS, REFERENCE, KernelSet


def pytest_collection_modifyitems(items):
    """Leaves out the pairings of a case and a kernel set that do not exist."""

    def exists(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        kernel_set = params.get("kernel_set") or params.get("invariant_set")
        if not isinstance(kernel_set, KernelSet):
            return True
        dtype = params.get("dtype", "float32")
        limits = item.iter_markers("interpreted_in") if kernel_set.interpreted else ()
        return DTYPES[dtype] in kernel_set.dtypes and all(dtype in limit.args for limit in limits)

    items[:] = filter(exists, items)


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
