"""The simulated driver's view of processes: PID namespaces, kills, stops and large numbers."""

import random
import signal

import pytest
from harness import CONTEXT_BYTES, MIB
from harness.machine import NEW_PID_NAMESPACE, Machine
from harness.needs import needs_namespaces
from harness.process import poll

START_ON_A_THREAD = """
    import threading
    def start():
        global creator
        creator = threading.get_native_id()
        cuda.start()
    thread = threading.Thread(target=start); thread.start(); thread.join()
    creator
"""


@needs_namespaces
@pytest.mark.parametrize("driver, listed", [
    ("535.104.05", [(9001, CONTEXT_BYTES), (9002, CONTEXT_BYTES)]),
    ("535.43.24", [(2, 0)]), ("535.113.01", [(2, 0)]), ("560", [(2, 0)]),
    ("565", [(2, CONTEXT_BYTES)]), ("570.133.07", [(2, CONTEXT_BYTES)]), ("575.51.03", [(2, CONTEXT_BYTES)]),
    ("570.148.08", [(1, CONTEXT_BYTES)]), ("580", [(1, CONTEXT_BYTES)])])
def test_process_list_inside_a_namespace(tmp_path, driver, listed):
    with Machine(tmp_path, "--driver", driver) as machine:
        machine.worker(env={"GPUSIM_HOST_PID": "9001"})("cuda.start()")
        inside = machine.worker(*NEW_PID_NAMESPACE, env={"GPUSIM_HOST_PID": "9002"})
        assert inside(START_ON_A_THREAD) == 2
        assert inside("nvml.processes()") == listed
        assert inside("nvml.memory()['used']") == 2 * CONTEXT_BYTES


@needs_namespaces
def test_a_pid_repeats_only_inside_a_namespace_and_the_host_sees_the_real_one(tmp_path):
    with Machine(tmp_path) as machine:
        inside, outside = machine.worker(*NEW_PID_NAMESPACE), machine.worker()
        inside("for _ in range(2): rm.Client().engine(); rm.Client().allocate(MIB)")
        assert inside("nvml.processes()") == [(1, 2 * MIB)] * 2
        [(pid, size)] = outside("nvml.processes()")
        with open(f"/proc/{pid}/status") as status:
            assert f"PPid:\t{inside.process.pid}\n" in status.read()
        assert machine.figures() == {pid: size} == {pid: 2 * MIB}


@needs_namespaces
@pytest.mark.parametrize("driver, own, marked", [
    ("520", 9002, False), ("565", 9002, False), ("580", 1, True)])
def test_samples_keep_outsiders(tmp_path, driver, own, marked):
    with Machine(tmp_path, "--driver", driver) as machine:
        outside = machine.worker(env={"GPUSIM_HOST_PID": "9001"})
        inside = machine.worker(*NEW_PID_NAMESPACE, env={"GPUSIM_HOST_PID": "9002"})
        for worker in outside, inside:
            worker("cuda.start(); cuda.launch(cuda.function(), 10**12)")
        expected = [(9001, 5000, marked), (own, 5000, False)]
        inside("c = rm.Client()")
        assert poll(lambda: inside("c.samples()"), expected.__eq__) == expected  # after a whole period
        assert inside("nvml.utilisation()") == [(9001, 50), (own, 50)]


CHURN = """
    import signal
    def churn():
        c = rm.Client()
        while True:
            handles = [c.allocate(MIB)[0] for _ in range(8)]
            fd = c.export(handles * 8)
            c.import_(fd, 64)
            os.close(fd)
            c.free(c.device)
            c.device = c.alloc(c.handle, rm.DEVICE, rm.block(56, "I", c.device_instance(0)))
    def spawn():
        r, w = os.pipe()
        pid = os.fork()
        if not pid:
            try:
                os.write(w, b"x")
                churn()
            finally:
                os._exit(1)
        os.read(r, 1), os.close(r), os.close(w)
        return pid
"""


def test_kills_and_stops_at_any_point_leave_the_count_exact(tmp_path):
    pauses = random.Random(1)
    with Machine(tmp_path) as machine:
        worker = machine.worker()
        worker(CHURN)
        worker("c = rm.Client(); c.allocate(6 * MIB)")
        for _ in range(100):
            # A lock held by the stopped process would hang the allocation.
            assert worker(f"""
                victims = spawn(), spawn()
                time.sleep({pauses.uniform(0.002, 0.01)})
                os.kill(victims[0], signal.SIGSTOP); os.waitpid(victims[0], os.WUNTRACED)
                c.free(c.allocate(MIB)[0])
                os.kill(victims[0], signal.SIGCONT)
                time.sleep({pauses.uniform(0, 0.002)})
                for pid in victims: os.kill(pid, signal.SIGKILL)
                ends = [os.waitpid(pid, 0)[1] for pid in victims]
                total, free, _ = c.heap_info()
                ends, total - free
            """) == ([signal.SIGKILL] * 2, 6 * MIB)


@pytest.mark.parametrize("driver, status, stride", [("535.86.10", 0, 32), ("535.98", 13, 0), ("550", 0, 24)])
def test_the_third_version_of_the_process_lists_varies_in_535(new_machine, driver, status, stride):
    machine = new_machine("--driver", driver)
    workers = machine.worker(), machine.worker()
    pids = {worker("cuda.start(); os.getpid()") for worker in workers}
    assert machine.worker()(f"""
        import ctypes, struct
        entries = ctypes.create_string_buffer(64)
        status = nvml.call("nvmlDeviceGetComputeRunningProcesses_v3", nvml.handle(0),
                           ctypes.byref(ctypes.c_uint(2)), entries, allow=[13])
        status, {{struct.unpack_from("I", entries, at)[0] for at in (0, {stride})}}
    """) == (status, {0} if status else pids)
