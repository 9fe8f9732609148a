"""A managed pool is charged its reserved size."""

import pytest
from harness import CONTEXT_BYTES, GIB, MIB, cuda


@pytest.fixture
def job(machine):
    job = machine.job("2G")
    job("cuda.start()")
    return job


def managed(machine):
    account = machine.account()
    assert account["used_bytes"] == machine.used() + account["managed_bytes"]
    return account["managed_bytes"]


@pytest.mark.parametrize("device", [0, None])
@pytest.mark.parametrize("entry", cuda.POOL_ENTRIES)
def test_charged_refused_and_refunded(machine, job, entry, device):
    job(f"pool = cuda.managed_pool({entry!r}, {device}); held = cuda.alloc_from_pool(GIB - 1, pool)")
    assert managed(machine) == GIB
    assert job("cuda.code_of(cuda.alloc_from_pool, GIB, pool)") == cuda.OUT_OF_MEMORY
    assert job("cuda.code_of(cuda.alloc, GIB)") == cuda.OUT_OF_MEMORY
    job("cuda.free_async(held)")
    assert managed(machine) == GIB
    job("cuda.synchronize()")
    assert managed(machine) == 0 and machine.account()["peak_bytes"] == CONTEXT_BYTES + GIB


@pytest.mark.parametrize("release", [
    "cuda.free(held)", "cuda.free_async(held); cuda.call('cuStreamSynchronize', 0)",
    "cuda.free_async(held); cuda.call('cuEventSynchronize', cuda.record())",
    "cuda.free_async(held); cuda.call(cuda.proc_address('cuCtxSynchronize', 13000), 0)"])
def test_every_call_that_shrinks_a_pool_refunds_it(machine, job, release):
    job("pool = cuda.managed_pool(); cuda.alloc_from_pool(MIB, pool); held = cuda.alloc_from_pool(GIB, pool)")
    job(release)
    assert managed(machine) == 32 * MIB


def test_memory_that_a_pool_keeps_stays_charged_and_is_not_charged_twice(machine, job):
    job("pool = cuda.managed_pool(); cuda.keep_freed_memory(pool)")
    for _ in range(3):
        job("cuda.free_async(cuda.alloc_from_pool(GIB, pool)); cuda.synchronize()")
        assert managed(machine) == GIB
    job("cuda.call('cuMemPoolTrimTo', pool, 100 * MIB)")
    assert managed(machine) == 128 * MIB
    job("cuda.call('cuMemPoolDestroy', pool)")
    assert managed(machine) == 0


def test_growth_that_could_not_be_foreseen_is_charged_or_undone(machine, job):
    """Memory freed in one stream is not free for another until a wait."""
    job("pool = cuda.managed_pool(); cuda.keep_freed_memory(pool)")
    job("first, second = cuda.stream(), cuda.stream()")
    job("cuda.free_async(cuda.alloc_from_pool(512 * MIB, pool, first), first)")
    job("cuda.free_async(cuda.alloc_from_pool(512 * MIB, pool, second), second)")
    assert managed(machine) == GIB
    assert job("cuda.code_of(cuda.alloc_from_pool, GIB, pool, first)") == cuda.OUT_OF_MEMORY
    assert managed(machine) == 0 == job("v = cuda.c_uint64(); cuda.call('cuMemPoolGetAttribute', pool, 5, "
                                        "cuda.byref(v)); v.value")


def test_a_pool_outlives_its_context_and_its_handle(machine, job):
    job("pool = cuda.managed_pool(); held = cuda.alloc_from_pool(GIB, pool); cuda.reset(); cuda.start()")
    job("cuda.call('cuMemPoolDestroy', pool); cuda.synchronize()")
    assert managed(machine) == GIB
    job("cuda.free_async(held)")
    assert managed(machine) == 0


def test_a_default_pool_is_still_counted_after_an_attempt_to_destroy_it(job):
    job("pool = cuda.managed_pool('cuMemGetDefaultMemPool')")
    assert job("cuda.status('cuMemPoolDestroy', pool)") == cuda.INVALID_VALUE
    for size in 2 * GIB, 2**64 - 1:
        assert job(f"cuda.code_of(cuda.alloc_from_pool, {size}, pool)") == cuda.OUT_OF_MEMORY


def test_a_pool_is_charged_to_the_gpu_that_it_prefers(machine, job):
    job("cuda.alloc_from_pool(GIB, cuda.managed_pool(device=1))")
    assert [machine.account(index=index)["managed_bytes"] for index in (0, 1)] == [0, GIB]


def test_a_pinned_pool_is_counted_once_beside_a_managed_one(machine, job):
    job("cuda.managed_pool()")
    job("cuda.alloc_from_pool(GIB, cuda.get('cuMemPoolCreate', (cuda.c_int * 22)(1, 0, 1)))")
    assert machine.agreed() == CONTEXT_BYTES + GIB and machine.account()["data_bytes"] == GIB


def test_asking_about_a_pool_spoils_no_capture(job):
    job("""
        pool = cuda.managed_pool(); captured, other = cuda.stream(True), cuda.stream(True)
        cuda.begin_capture(captured); cuda.alloc_from_pool(MIB, pool, other); cuda.end_capture(captured)""")


def test_ignored_managed_memory_includes_pools(machine):
    job = machine.job("1G", env={"GPUQUOTA_MANAGED": "ignore"})
    job("cuda.start(); cuda.free(cuda.alloc_from_pool(2 * GIB, cuda.managed_pool()))")
    assert machine.account()["peak_bytes"] == CONTEXT_BYTES


def test_threads_that_share_a_pool_leave_nothing_charged(machine, job):
    job("""
        from concurrent.futures import ThreadPoolExecutor
        pool = cuda.managed_pool()
        def churn(number):
            cuda.start()
            for size in range(1, 100):
                cuda.free_async(cuda.alloc_from_pool((size * number % 50 + 1) * MIB, pool))
                cuda.synchronize()
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(churn, range(4)))
        cuda.synchronize()""")
    assert managed(machine) == 0
