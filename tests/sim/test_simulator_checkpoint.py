"""The checkpoint calls of the stand-in for libcuda."""

import signal

import pytest
from harness import CONTEXT_BYTES, GIB, MS, cuda
from harness.paths import BUILD_DIR
from harness.process import WorkerError, output, run, wait_until

SUSPEND = "cuda.checkpoint('Lock', 'Checkpoint')"
RESUME = "cuda.checkpoint('Restore', 'Unlock')"


@pytest.fixture
def program(machine):
    worker = machine.worker()
    worker("""
        import ctypes, glob, resource, threading
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        context, kernel, stream, event = cuda.start(), cuda.function(), cuda.stream(), cuda.record()
        held = cuda.alloc(GIB)
        cuda.write(held, b"kept")
        out = (ctypes.c_uint64 * 8)()

        def in_thread(action):
            def body():
                cuda.status("cuCtxSetCurrent", context)
                thread.code = cuda.code_of(action)
            thread = threading.Thread(target=body, daemon=True)
            thread.start()
            return thread

        def device_files():
            nodes = [os.stat(f"/dev/nvidia{name}") for name in ("ctl", "-uvm", 0, 1)]
            opened = [os.stat(path) for path in glob.glob("/proc/self/fd/*") if os.path.exists(path)]
            return sum(os.path.samestat(node, file) for node in nodes for file in opened)
    """)
    return worker


def test_the_states_follow_in_order(program):
    steps = ["Lock", "Checkpoint", "Restore", "Unlock"]
    for step, allowed, state in [("Lock", ["Checkpoint", "Unlock"], cuda.LOCKED),
                                 ("Checkpoint", ["Restore"], cuda.CHECKPOINTED),
                                 ("Restore", ["Checkpoint", "Unlock"], cuda.LOCKED),
                                 ("Unlock", ["Lock"], cuda.RUNNING)]:
        program(f"in_thread(lambda: cuda.checkpoint('{step}')).join()")
        for other in set(steps) - set(allowed):
            assert program(f"cuda.code_of(cuda.checkpoint, '{other}')") == cuda.ILLEGAL_STATE
        assert program("cuda.checkpoint_state()") == state


def test_all_memory_leaves_the_card_and_comes_back_with_its_data(machine, program):
    program("""
        peer = cuda.start(1)
        cuda.call("cuCtxEnablePeerAccess", context, 0)
        cuda.call("cuCtxSetCurrent", context)
        unmapped = cuda.vmm_create(2 * MIB)
        places = [held + 6 * MIB - 3, cuda.alloc(100), cuda.alloc(100), cuda.alloc_async(MIB),
                  cuda.vmm_map(cuda.vmm_create(4 * MIB), 4 * MIB), cuda.get("cuMemAllocHost_v2", 100)]
        for index, place in enumerate(places):
            cuda.write(place, b"place %d" % index)
        cuda.call("cuMemsetD8_v2", held + 4, ord("!"), 2)
    """)

    def cards():
        return [(gpu["used"], [(row["bytes"], row["duplicated_bytes"]) for row in gpu["processes"]])
                for gpu in machine.state()["gpus"]]

    before, files = cards(), program("device_files()")
    assert files == 4
    for _ in range(2):
        program(SUSPEND)
        assert (cards(), program("device_files()")) == ([(0, []), (0, [])], 0)
        program(RESUME)
        assert (cards(), program("device_files()")) == (before, files)
        assert program("[cuda.read(place, 7) for place in places]") == [b"place %d" % i for i in range(6)]
        assert program("cuda.read(held, 7), cuda.read(held + 100 * MIB, 1)") == (b"kept!!\0", b"\0")
    program("cuda.free(held)")
    assert machine.used() == before[0][0] - GIB


def test_streams_events_graphs_and_a_capture_stay_valid(program):
    program(f"""
        cuda.launch(kernel, 5 * MS, stream)
        first = cuda.record(stream)
        cuda.begin_capture(stream)
        cuda.launch(kernel, 20 * MS, stream)
        {SUSPEND}; time.sleep(0.1); {RESUME}
        graph = cuda.end_capture(stream)
        cuda.call("cuStreamQuery", stream)
        second = cuda.record(stream)
        {SUSPEND}; {RESUME}
        cuda.call("cuGraphLaunch", graph, stream)
        third = cuda.record(stream)
    """)
    assert program("cuda.elapsed_ms(first, second)") >= 100
    assert program("cuda.elapsed_ms(second, third)") >= 20


def test_lock_waits_for_queued_work(machine, program):
    program("cuda.launch(kernel, 100 * MS); cuda.checkpoint('Lock')")
    assert machine.gpu()["gpu_time_ns"] == 100 * MS
    program("cuda.synchronize(); cuda.memory_info(); cuda.checkpoint('Unlock')")
    program("cuda.launch(kernel, 1000_000 * MS)")
    assert program("cuda.code_of(cuda.checkpoint, 'Lock', timeout_ms=20)") == cuda.NOT_READY
    assert program("cuda.launch(kernel, 1); cuda.checkpoint_state()") == cuda.RUNNING


@pytest.mark.parametrize("stop, go_on", [(SUSPEND, "cuda.checkpoint('Restore')"),
                                         ("cuda.checkpoint('Lock')", "pass")])
def test_calls_that_wait_until_unlock(program, stop, go_on):
    program(f"""
        spare, private = cuda.alloc(MIB), cuda.private_launch()
        cuda.start()
        {stop}
        threads = [in_thread(action) for action in [
            lambda: cuda.launch(kernel, 1), lambda: cuda.call(private), lambda: cuda.alloc(MIB),
            lambda: cuda.call("cuMemsetD8_v2", held, 0, 1), lambda: cuda.write(held, b"x"),
            lambda: cuda.read(held, 1), lambda: cuda.get("cuMemAllocHost_v2", 1), lambda: cuda.free(spare),
            cuda.stream, cuda.record, cuda.init, lambda: cuda.call("cuDevicePrimaryCtxRelease_v2", 0),
            lambda: cuda.get("cuDevicePrimaryCtxRetain", 1)]]
        time.sleep(0.1); {go_on}; time.sleep(0.1)
    """)
    assert all(program("[thread.is_alive() for thread in threads]"))
    assert program("cuda.checkpoint('Unlock'); {thread.join() or thread.code for thread in threads}") == {0}


@pytest.mark.parametrize("call", ["'cuCtxSynchronize'", "'cuStreamSynchronize', stream", "'cuStreamQuery', 0",
                                  "'cuEventQuery', event", "'cuEventSynchronize', event"])
def test_calls_that_crash(program, call):
    with pytest.raises(WorkerError, match=f"ended with status -{signal.SIGSEGV:d}"):
        program(f"{SUSPEND}; cuda.status({call})")


def test_calls_that_fail_and_calls_that_work(program):
    program(SUSPEND)
    for call in ["'cuMemGetInfo_v2', out, out", "'cuDeviceGetAttribute', out, 1, 0",
                 "'cuDeviceGetName', out, 64, 0"]:
        assert program(f"cuda.status({call})") == cuda.OPERATING_SYSTEM
    program("""
        for call in [("cuCtxGetDevice", out), ("cuCtxGetCurrent", out), ("cuCtxSetCurrent", context),
                     ("cuCtxPushCurrent_v2", context), ("cuCtxPopCurrent_v2", out), ("cuDeviceGet", out, 0),
                     ("cuPointerGetAttribute", out, 1, held), ("cuDevicePrimaryCtxGetState", 0, out, out),
                     ("cuDevicePrimaryCtxRetain", out, 0), ("cuDeviceGetCount", out),
                     ("cuGetErrorString", 2, out)]:
            cuda.call(*call)
        cuda.total_memory(), cuda.pci_address(), cuda.uuid(), cuda.proc_address("cuInit")
        cuda.exchange_capture_mode(cuda.RELAXED)
    """)


def test_a_restore_without_room_is_fatal(machine, program):
    program(f"{SUSPEND}; waiter = in_thread(cuda.stream)")
    neighbour = machine.worker()
    neighbour("cuda.start(); cuda.alloc(cuda.memory_info()[0] - GIB)")
    assert program("cuda.code_of(cuda.checkpoint, 'Restore')") == cuda.OUT_OF_MEMORY
    neighbour.finish()
    assert program("cuda.checkpoint_state()") == cuda.FAILED
    assert program("""
        waiter.join()
        {waiter.code, *map(cuda.code_of, [cuda.init, cuda.synchronize, cuda.uuid]),
         *(cuda.code_of(cuda.checkpoint, step) for step in ("Restore", "Unlock"))}
    """) == {cuda.OPERATING_SYSTEM}


@pytest.mark.parametrize("cause, code, cure", [
    ("address = cuda.alloc_managed(MIB)", cuda.NOT_SUPPORTED, "cuda.free(address)"),
    ("address = cuda.alloc_from_pool(MIB, cuda.managed_pool())", cuda.NOT_SUPPORTED, "cuda.free(address)"),
    ("own = cuda.vmm_create(2 * MIB); cuda.vmm_export(own)", cuda.NOT_SUPPORTED, "cuda.vmm_release(own)"),
    ("own = cuda.vmm_create(2 * MIB); other = cuda.vmm_import(cuda.vmm_export(own)); cuda.vmm_release(own)",
     cuda.NOT_SUPPORTED, "cuda.vmm_release(other)"),
    ("os.environ['GPUSIM_FAIL_CHECKPOINTS'] = '1'", cuda.OUT_OF_MEMORY, "pass")])
def test_a_refused_checkpoint_leaves_the_process_intact(program, cause, code, cure):
    assert program(f"{cause}; cuda.code_of(cuda.checkpoint, 'Lock', 'Checkpoint')") == code
    assert program("cuda.checkpoint_state()") == cuda.LOCKED
    assert program("cuda.checkpoint('Unlock'); cuda.read(held, 4)") == b"kept"
    program(f"{cure}; {SUSPEND}")


def test_no_room_for_the_host_copy(program):
    assert program("""
        cuda.call("cuMemsetD8_v2", held + 4, 1, 32 * MIB)
        cuda.checkpoint("Lock")
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + 16 * MIB, -1))
        cuda.code_of(cuda.checkpoint, "Checkpoint")
    """) == cuda.OUT_OF_MEMORY
    assert program("cuda.checkpoint('Unlock'); cuda.read(held, 5)") == b"kept\1"


def test_mig_is_refused(new_machine):
    worker = new_machine("--mig", "0=4G").worker()
    assert worker("cuda.start(); cuda.code_of(cuda.checkpoint, 'Lock', 'Checkpoint')") == cuda.NOT_SUPPORTED


def test_a_process_without_a_context(machine):
    machine.worker()(f"cuda.init(); {SUSPEND}; {RESUME}; cuda.start()")
    assert machine.used() == CONTEXT_BYTES


@pytest.mark.parametrize("driver, version, exists", [("565", 12070, False), ("570", 12080, True)])
def test_the_calls_came_with_driver_570(new_machine, driver, version, exists):
    worker = new_machine("--driver", driver).worker()
    assert bool(worker(f"cuda.proc_address('cuCheckpointProcessLock', {version})")) == exists
    assert worker("cuda.init(); cuda.code_of(cuda.checkpoint_state)") == (0 if exists else cuda.NOT_SUPPORTED)


def test_fork_and_exit(machine, program):
    program(f"""
        reader, writer = os.pipe()
        if os.fork() == 0:  # keeps the device files open
            os.close(writer); os.read(reader, 1); os._exit(0)
        {SUSPEND}
        child = os.fork()
        if child == 0:
            os._exit(cuda.code_of(cuda.alloc, 1))
    """)
    assert machine.used() == 0
    assert program("os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])") == cuda.NOT_INITIALIZED
    assert program.finish() == 0


@pytest.mark.parametrize("control, before, step", [("GPUSIM_CHECKPOINT_MS", "pass", "'Lock', 'Checkpoint'"),
                                                   ("GPUSIM_RESTORE_MS", SUSPEND, "'Restore'")])
def test_a_slow_step_does_not_delay_the_calls_that_work(machine, program, control, before, step):
    program(f"{before}; os.environ['{control}'] = '1000000'")
    program(f"slow = in_thread(lambda: cuda.checkpoint({step}))")
    wait_until(lambda: program("cuda.code_of(cuda.memory_info)") == cuda.OPERATING_SYSTEM
               and machine.used() == CONTEXT_BYTES + GIB)
    assert program("cuda.uuid(); time.sleep(0.1); slow.is_alive()")


def test_libcuda_reaches_libc_through_its_got_and_itself_directly():
    relocations = output(run("readelf", "--relocs", "--wide", BUILD_DIR / "sim/libcuda.so.1"))
    names = {word.split("@")[0] for word in relocations.split()}
    assert names >= {"mmap", "munmap", "memcpy", "pthread_rwlock_rdlock", "pthread_rwlock_wrlock"}
    assert [name for name in names if name.startswith(("cu", "dlsym"))] == []
