"""Shared and managed memory: charged once, and for as long as anything in the quota keeps it alive."""

import pytest
from simlib import CONTEXT_BYTES, GIB, MIB, cuda
from simlib.site import CLI

DRIVERS = pytest.mark.parametrize("driver", ["515", "535", "550", "595"])


def started(*workers):
    for worker in workers:
        worker("cuda.start()")
    return workers


def share_by_ipc(site, exporter, importer):
    """Returns the code with which each lets go."""
    importer(f"address = cuda.ipc_open({exporter('address = cuda.alloc(GIB); cuda.ipc_export(address)')})")
    return "cuda.free(address)", "cuda.ipc_close(address)"


def share_by_descriptor(site, exporter, importer):
    exporter("handle = cuda.vmm_create(GIB); fd = cuda.vmm_export(handle)")
    site.hand_over(exporter, importer)
    importer("handle = cuda.vmm_import(fd); os.close(fd)")
    return "cuda.vmm_release(handle)", "cuda.vmm_release(handle)"


WAYS = pytest.mark.parametrize("share", [share_by_ipc, share_by_descriptor])


@DRIVERS
@WAYS
def test_charged_once_until_the_last_holder_lets_go(new_site, driver, share):
    site = new_site("--driver", driver)
    jobs = started(site.job("3G"), site.job("3G"))
    for order in (0, 1), (1, 0):
        releases = share(site, *jobs)
        assert site.account()["shared_bytes"] == GIB
        for who in order:
            assert site.count() == site.used() == 2 * CONTEXT_BYTES + GIB
            jobs[who](releases[who])
        assert site.count() == site.used() == 2 * CONTEXT_BYTES
    assert site.account()["peak_bytes"] == site.gpu()["peak"]


@WAYS
@pytest.mark.parametrize("first", [0, 1], ids=["exporter", "importer"])
def test_it_outlives_whichever_holder_is_killed(site, share, first):
    jobs = started(site.job("3G"), site.job("3G"))
    share(site, *jobs)
    site.kill(jobs[first])
    survivor = jobs[1 - first]
    assert site.count() == site.used() == CONTEXT_BYTES + GIB
    assert survivor("cuda.code_of(cuda.alloc, 2 * GIB)") == cuda.OUT_OF_MEMORY
    assert survivor("nvml.processes()") == [(survivor("os.getpid()"), CONTEXT_BYTES + GIB)]
    site.kill(survivor)
    assert site.count() == site.used() == 0


@pytest.mark.parametrize("export", ["c.export([handle])", "c.export_one(handle)"])
def test_a_descriptor_alone_keeps_it_charged(site, export):
    exporter, keeper = site.job("1G"), site.job("1G")
    exporter(f"c = rm.Client(); handle, _ = c.allocate(GIB); fd = {export}; c.free(handle)")
    site.hand_over(exporter, keeper)
    site.kill(exporter)
    assert site.count() == site.used() == GIB
    assert keeper("c = rm.Client(); rm.status_of(c.allocate, MIB)") != 0
    assert keeper("os.close(fd); rm.status_of(c.allocate, GIB)") == 0


def test_overwriting_a_slot_drops_its_memory(site):
    job = site.job("1G")
    job("""
        c = rm.Client(); handles = [c.allocate(size * MIB)[0] for size in (2, 4, 8)]
        fd = c.export(handles[:2]); c.export(handles[2:], fd, 1)
        for handle in handles: c.free(handle)""")
    assert site.count() == site.used() == 10 * MIB
    job("c.export([0], fd)")
    assert site.count() == site.used() == 8 * MIB


@WAYS
def test_an_import_from_outside_is_charged_and_never_refused(site, share):
    outsider, job = started(site.worker(), site.job("1G"))
    _, let_go = share(site, outsider, job)
    assert site.count() == CONTEXT_BYTES + GIB
    assert job("cuda.memory_info(), cuda.code_of(cuda.alloc, 2 * MIB)") == ((0, GIB), cuda.OUT_OF_MEMORY)
    job(let_go)
    assert job("cuda.memory_info()") == (GIB - CONTEXT_BYTES, GIB)


@WAYS
def test_two_quotas_each_pay_and_their_common_parent_once(site, share):
    outer = [CLI, "run", "--name", "outer", "--memory", "8G", "--"]
    first, second = started(*(site.job("2G", name=name, before=outer) for name in "ab"))
    let_go, _ = share(site, first, second)
    assert site.count("a") == site.count("b") == CONTEXT_BYTES + GIB
    first(let_go)
    assert (site.count("a"), site.count("b")) == (CONTEXT_BYTES, CONTEXT_BYTES + GIB)
    assert site.count("outer") == site.used() == 2 * CONTEXT_BYTES + GIB


def test_a_peer_mapping_is_charged_on_the_gpu_that_has_the_memory(site):
    job, other = site.job("2G"), site.job("2G")
    handle = job("""
        owner = cuda.start(0); address = cuda.alloc(GIB)
        cuda.start(1); cuda.call("cuCtxEnablePeerAccess", owner, 0); cuda.ipc_export(address)""")
    other(f"cuda.start(1); cuda.ipc_open({handle})")
    assert [site.count(index=gpu) for gpu in (0, 1)] == [CONTEXT_BYTES + GIB, 2 * CONTEXT_BYTES]
    assert [site.used(gpu) for gpu in (0, 1)] == [CONTEXT_BYTES + GIB, 2 * CONTEXT_BYTES]


@pytest.mark.parametrize("second", ["a", "rm.Client(fd=a.fd)", "rm.Client()"])
@pytest.mark.parametrize("first_goes", ["a.free(handle)", "b.free(copy)"])
def test_a_duplicate_within_a_process_is_charged_once(site, second, first_goes):
    job = site.job("8M")
    job(f"a = rm.Client(); b = {second}; handle, _ = a.allocate(8 * MIB)")
    job("copy = b.dup(a.handle, handle, handle=7)")
    assert site.count() == 8 * MIB
    job(first_goes)
    assert site.count() == site.used() == 8 * MIB
    job("rm.status_of(a.free, handle), rm.status_of(b.free, copy)")
    assert site.count() == site.used() == 0


def test_more_importers_than_a_share_can_list(site):
    job = site.job("8M")
    job("""
        a = rm.Client(); handle, _ = a.allocate(8 * MIB); fd = a.export([handle])
        clients = [rm.Client() for _ in range(16)]
        copies = [c.import_(fd)[0] for c in clients]
        os.close(fd); a.free(handle)
        for c, copy in zip(clients[:-1], copies): c.free(copy)""")
    assert site.count() == site.used() == 8 * MIB
    job("clients[-1].free(copies[-1])")
    assert site.count() == site.used() == 0


def test_shares_held_only_by_closed_descriptors_do_not_fill_the_table(site):
    job = site.job("8G")
    job("""
        c = rm.Client(); c.free(c.allocate(4 * GIB)[0])
        for _ in range(4200):
            handle, _ = c.allocate(1); fd = c.export([handle]); c.free(handle); os.close(fd)
        handle, _ = c.allocate(2 * MIB); fd = c.export([handle]); c.free(handle)""")
    assert site.count() == site.used() == 2 * MIB


@DRIVERS
def test_managed_memory_is_charged_in_full_as_its_own_kind(new_site, driver):
    site = new_site("--driver", driver)
    [job] = started(site.job("2G"))
    job("address = cuda.alloc_managed(GIB)")
    assert (site.account()["managed_bytes"], site.count()) == (GIB, CONTEXT_BYTES + GIB)
    assert job("[cuda.code_of(take, GIB) for take in (cuda.alloc_managed, cuda.alloc)]") == [2, 2]
    assert job("cuda.code_of(cuda.alloc_managed, 2**64 - 1)") == cuda.OUT_OF_MEMORY
    job("cuda.free(address)")
    assert site.agreed() == CONTEXT_BYTES


@pytest.mark.parametrize("start, end", [
    ("cuda.start()", "cuda.reset()"), ("cuda.start()", "cuda.call('cuDevicePrimaryCtxRelease_v2', 0)"),
    ("context = cuda.create_context()", "cuda.destroy_context(context)")])
def test_managed_memory_goes_with_its_context_only(site, start, end):
    job = site.job("4G")
    job(f"cuda.create_context(); cuda.alloc_managed(2 * MIB); {start}; cuda.alloc_managed(GIB); {end}")
    assert site.account()["managed_bytes"] == 2 * MIB
    site.kill(job)
    assert site.count() == 0


@pytest.mark.parametrize("version", [11030, 12000, 13000])
def test_managed_memory_through_get_proc_address(site, version):
    [job] = started(site.job("2G"))
    job(f"take, free = (cuda.proc_address(name, {version}) for name in ('cuMemAllocManaged', 'cuMemFree'))")
    assert job("address = cuda.get(take, GIB, 1); cuda.code_of(cuda.get, take, GIB, 1)") == cuda.OUT_OF_MEMORY
    job("cuda.call(free, address)")
    assert site.agreed() == CONTEXT_BYTES


def test_ignoring_managed_memory_is_for_the_whole_quota_to_decide(site):
    ignore = {"GPUQUOTA_MANAGED": "ignore"}
    jobs = started(site.job("2G", env=ignore))
    jobs += started(site.job(),
                    site.job("2G", name="strict", inside=["env", "GPUQUOTA_MANAGED=ignore"]),
                    site.job(name="inner", before=[CLI, "run", "--memory", "2G", "--", "env",
                                                   "GPUQUOTA_MANAGED=ignore"]))
    assert [job("cuda.code_of(cuda.alloc_managed, 4 * GIB)") for job in jobs] == [0, 0, 2, 2]
    assert site.count() == 2 * CONTEXT_BYTES


def test_null_pointers_and_threads_without_a_context_get_the_drivers_answers(site):
    code = """
        import concurrent.futures, ctypes
        out = ctypes.byref(ctypes.c_uint64())
        calls = [("cuMemAllocManaged", None, 8 * GIB, 1), ("cuMemAllocManaged", out, 0, 1),
                 ("cuMemAllocManaged", out, 8 * GIB, 99), ("cuMemAlloc_v2", None, MIB), ("cuMemFree_v2", 0),
                 ("cuMemFree_v2", 12345), ("cuMemGetInfo_v2", None, None), ("cuMemGetInfo_v2", out, None),
                 ("cuDeviceTotalMem_v2", None, 0), ("cuDeviceTotalMem_v2", out, 99),
                 ("cuDevicePrimaryCtxRetain", None, 0), ("cuDevicePrimaryCtxReset_v2", 999),
                 ("cuLaunchKernelEx", None, None, None, None), ("cuCtxDestroy_v2", None),
                 ("cuGetProcAddress_v2", None, out, 12000, 0, None),
                 ("cuGetProcAddress_v2", b"cuMemFree", None, 12000, 0, None)]
        attempt = lambda *more: [cuda.status(*call) for call in [*calls, *more]]
        large = ("cuMemAllocManaged", out, 8 * GIB, 1)
        early = attempt(large); cuda.start()
        early, attempt(), concurrent.futures.ThreadPoolExecutor().submit(attempt, large).result()"""
    answers = site.job("1G")(code)
    assert site.agreed() == CONTEXT_BYTES
    assert answers == site.worker()(code) and answers[2][-1] == cuda.INVALID_CONTEXT
