"""Shared and managed memory: charged once, and for as long as anything in the quota keeps it alive."""

import pytest
from harness import CONTEXT_BYTES, GIB, MIB, cuda
from harness.paths import CLI

DRIVERS = pytest.mark.parametrize("driver", ["515", "535", "550", "595"])


def started(*workers):
    for worker in workers:
        worker("cuda.start()")
    return workers


def share_by_ipc(machine, exporter, importer):
    """Returns the code with which each lets go."""
    importer(f"address = cuda.ipc_open({exporter('address = cuda.alloc(GIB); cuda.ipc_export(address)')})")
    return "cuda.free(address)", "cuda.ipc_close(address)"


def share_by_descriptor(machine, exporter, importer):
    exporter("handle = cuda.vmm_create(GIB); fd = cuda.vmm_export(handle)")
    machine.pass_fd(exporter, importer)
    importer("handle = cuda.vmm_import(fd); os.close(fd)")
    return "cuda.vmm_release(handle)", "cuda.vmm_release(handle)"


WAYS = pytest.mark.parametrize("share", [share_by_ipc, share_by_descriptor])


@DRIVERS
@WAYS
def test_charged_once_until_the_last_holder_lets_go(new_machine, driver, share):
    machine = new_machine("--driver", driver)
    jobs = started(machine.job("3G"), machine.job("3G"))
    for order in (0, 1), (1, 0):
        releases = share(machine, *jobs)
        assert machine.account()["shared_bytes"] == GIB
        for who in order:
            assert machine.count() == machine.used() == 2 * CONTEXT_BYTES + GIB
            jobs[who](releases[who])
        assert machine.count() == machine.used() == 2 * CONTEXT_BYTES
    assert machine.account()["peak_bytes"] == machine.gpu()["peak"]


@WAYS
@pytest.mark.parametrize("first", [0, 1], ids=["exporter", "importer"])
def test_it_outlives_whichever_holder_is_killed(machine, share, first):
    jobs = started(machine.job("3G"), machine.job("3G"))
    share(machine, *jobs)
    machine.kill(jobs[first])
    survivor = jobs[1 - first]
    assert machine.count() == machine.used() == CONTEXT_BYTES + GIB
    assert survivor("cuda.code_of(cuda.alloc, 2 * GIB)") == cuda.OUT_OF_MEMORY
    assert survivor("nvml.processes()") == [(survivor("os.getpid()"), CONTEXT_BYTES + GIB)]
    machine.kill(survivor)
    assert machine.count() == machine.used() == 0


@pytest.mark.parametrize("export", ["c.export([handle])", "c.export_one(handle)"])
def test_a_descriptor_alone_keeps_it_charged(machine, export):
    exporter, keeper = machine.job("1G"), machine.job("1G")
    exporter(f"c = rm.Client(); handle, _ = c.allocate(GIB); fd = {export}; c.free(handle)")
    machine.pass_fd(exporter, keeper)
    machine.kill(exporter)
    assert machine.count() == machine.used() == GIB
    assert keeper("c = rm.Client(); rm.status_of(c.allocate, MIB)") != 0
    assert keeper("os.close(fd); rm.status_of(c.allocate, GIB)") == 0


def test_overwriting_a_slot_drops_its_memory(machine):
    job = machine.job("1G")
    job("""
        c = rm.Client(); handles = [c.allocate(size * MIB)[0] for size in (2, 4, 8)]
        fd = c.export(handles[:2]); c.export(handles[2:], fd, 1)
        for handle in handles: c.free(handle)""")
    assert machine.count() == machine.used() == 10 * MIB
    job("c.export([0], fd)")
    assert machine.count() == machine.used() == 8 * MIB


@WAYS
def test_an_import_from_outside_is_charged_and_never_refused(machine, share):
    outsider, job = started(machine.worker(), machine.job("1G"))
    _, let_go = share(machine, outsider, job)
    assert machine.count() == CONTEXT_BYTES + GIB
    assert job("cuda.memory_info(), cuda.code_of(cuda.alloc, 2 * MIB)") == ((0, GIB), cuda.OUT_OF_MEMORY)
    job(let_go)
    assert job("cuda.memory_info()") == (GIB - CONTEXT_BYTES, GIB)


@WAYS
def test_two_quotas_each_pay_and_their_common_parent_once(machine, share):
    outer = [CLI, "run", "--name", "outer", "--memory", "8G", "--"]
    first, second = started(*(machine.job("2G", name=name, before=outer) for name in "ab"))
    let_go, _ = share(machine, first, second)
    assert machine.count("a") == machine.count("b") == CONTEXT_BYTES + GIB
    first(let_go)
    assert (machine.count("a"), machine.count("b")) == (CONTEXT_BYTES, CONTEXT_BYTES + GIB)
    assert machine.count("outer") == machine.used() == 2 * CONTEXT_BYTES + GIB


def test_a_peer_mapping_is_charged_on_the_gpu_that_has_the_memory(machine):
    job, other = machine.job("2G"), machine.job("2G")
    handle = job("""
        owner = cuda.start(0); address = cuda.alloc(GIB)
        cuda.start(1); cuda.call("cuCtxEnablePeerAccess", owner, 0); cuda.ipc_export(address)""")
    other(f"cuda.start(1); cuda.ipc_open({handle})")
    assert [machine.count(index=gpu) for gpu in (0, 1)] == [CONTEXT_BYTES + GIB, 2 * CONTEXT_BYTES]
    assert [machine.used(gpu) for gpu in (0, 1)] == [CONTEXT_BYTES + GIB, 2 * CONTEXT_BYTES]


@pytest.mark.parametrize("second", ["a", "rm.Client(fd=a.fd)", "rm.Client()"])
@pytest.mark.parametrize("first_goes", ["a.free(handle)", "b.free(copy)"])
def test_a_duplicate_within_a_process_is_charged_once(machine, second, first_goes):
    job = machine.job("8M")
    job(f"a = rm.Client(); b = {second}; handle, _ = a.allocate(8 * MIB)")
    job("copy = b.dup(a.handle, handle, handle=7)")
    assert machine.count() == 8 * MIB
    job(first_goes)
    assert machine.count() == machine.used() == 8 * MIB
    job("rm.status_of(a.free, handle), rm.status_of(b.free, copy)")
    assert machine.count() == machine.used() == 0


def test_more_importers_than_a_share_can_list(machine):
    job = machine.job("8M")
    job("""
        a = rm.Client(); handle, _ = a.allocate(8 * MIB); fd = a.export([handle])
        clients = [rm.Client() for _ in range(16)]
        copies = [c.import_(fd)[0] for c in clients]
        os.close(fd); a.free(handle)
        for c, copy in zip(clients[:-1], copies): c.free(copy)""")
    assert machine.count() == machine.used() == 8 * MIB
    job("clients[-1].free(copies[-1])")
    assert machine.count() == machine.used() == 0


def test_shares_held_only_by_closed_descriptors_do_not_fill_the_table(machine):
    job = machine.job("8G")
    job("""
        c = rm.Client(); c.free(c.allocate(4 * GIB)[0])
        for _ in range(4200):
            handle, _ = c.allocate(1); fd = c.export([handle]); c.free(handle); os.close(fd)
        handle, _ = c.allocate(2 * MIB); fd = c.export([handle]); c.free(handle)""")
    assert machine.count() == machine.used() == 2 * MIB


@DRIVERS
def test_managed_memory_is_charged_in_full_as_its_own_kind(new_machine, driver):
    machine = new_machine("--driver", driver)
    [job] = started(machine.job("2G"))
    job("address = cuda.alloc_managed(GIB)")
    assert (machine.account()["managed_bytes"], machine.count()) == (GIB, CONTEXT_BYTES + GIB)
    assert job("[cuda.code_of(take, GIB) for take in (cuda.alloc_managed, cuda.alloc)]") == [2, 2]
    assert job("cuda.code_of(cuda.alloc_managed, 2**64 - 1)") == cuda.OUT_OF_MEMORY
    job("cuda.free(address)")
    assert machine.agreed() == CONTEXT_BYTES


@pytest.mark.parametrize("start, end", [
    ("cuda.start()", "cuda.reset()"), ("cuda.start()", "cuda.call('cuDevicePrimaryCtxRelease_v2', 0)"),
    ("context = cuda.create_context()", "cuda.destroy_context(context)")])
def test_managed_memory_goes_with_its_context_only(machine, start, end):
    job = machine.job("4G")
    job(f"cuda.create_context(); cuda.alloc_managed(2 * MIB); {start}; cuda.alloc_managed(GIB); {end}")
    assert machine.account()["managed_bytes"] == 2 * MIB
    machine.kill(job)
    assert machine.count() == 0


@pytest.mark.parametrize("version", [11030, 12000, 13000])
def test_managed_memory_through_get_proc_address(machine, version):
    [job] = started(machine.job("2G"))
    job(f"take, free = (cuda.proc_address(name, {version}) for name in ('cuMemAllocManaged', 'cuMemFree'))")
    assert job("address = cuda.get(take, GIB, 1); cuda.code_of(cuda.get, take, GIB, 1)") == cuda.OUT_OF_MEMORY
    job("cuda.call(free, address)")
    assert machine.agreed() == CONTEXT_BYTES


def test_ignoring_managed_memory_is_for_the_whole_quota_to_decide(machine):
    ignore = {"GPUQUOTA_MANAGED": "ignore"}
    jobs = started(machine.job("2G", env=ignore))
    jobs += started(machine.job(),
                    machine.job("2G", name="strict", inside=["env", "GPUQUOTA_MANAGED=ignore"]),
                    machine.job(name="inner", before=[CLI, "run", "--memory", "2G", "--", "env",
                                                      "GPUQUOTA_MANAGED=ignore"]))
    assert [job("cuda.code_of(cuda.alloc_managed, 4 * GIB)") for job in jobs] == [0, 0, 2, 2]
    assert machine.count() == 2 * CONTEXT_BYTES


def test_null_pointers_and_threads_without_a_context_get_the_drivers_answers(machine):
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
    answers = machine.job("1G")(code)
    assert machine.agreed() == CONTEXT_BYTES
    assert answers == machine.worker()(code) and answers[2][-1] == cuda.INVALID_CONTEXT
