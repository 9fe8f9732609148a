"""Every CUDA function that allocates or launches is hooked, or listed with a reason. tests/gpu checks the
installed driver in the same way."""

import glob

import pytest
from harness import cuda_symbols
from harness.paths import BUILD_DIR

STUBS = sorted(glob.glob("/usr/local/cuda/lib*/stubs/libcuda.so"))[:1]


@pytest.mark.parametrize("library", [BUILD_DIR / "sim/libcuda.so.1", *STUBS], ids=str)
def test_no_function_is_unaccounted_for(library):
    names = cuda_symbols.exported(library)
    assert "cuMemAllocManaged" in names and cuda_symbols.unexplained(names) == []


def test_a_new_function_or_a_new_variant_of_a_hooked_one_is_noticed():
    new = {"cuMemAllocSomehow", "cuLaunchKernel_v2", "cuMemAlloc_v3", "cuMemFreeAsync_v2_ptsz"}
    assert cuda_symbols.unexplained(new | {"cuCtxCreate_v9", "cuDeviceGetColour"}) == sorted(new)
