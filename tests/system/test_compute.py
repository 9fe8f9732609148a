"""The compute share through the real command, library and hooks, on the simulated GPU.

These tests check that each route is paced and counted, which holds on a machine of any speed. How closely the
share holds is tested on a virtual clock in tests/unit/test_pacing.c, and measured by bench/share.py.
"""

import os
import signal
import struct
import time

import pytest
from harness import MS, cuda
from harness.ledger import ledger_path, set_field
from harness.needs import require_success
from harness.paths import CLI
from harness.process import run, wait_until

PREPARE = """
    import threading
    cuda.start(); kernel = cuda.function(); stream = cuda.stream()
    def threads():
        return sorted(open(f"/proc/self/task/{task}/comm").read() for task in os.listdir("/proc/self/task"))
"""
LAUNCH = "cuda.launch(kernel, 2 * MS, stream)"


def start(machine, *flags, name="q", before=(), inside=()):
    job = machine.job(name=name, flags=flags, before=before, inside=inside)
    job(PREPARE)
    return job


def true_seconds(machine, job, minor=0):
    pid = job("os.getpid()")
    return sum(row["gpu_time_ns"] for row in machine.gpu(minor)["processes"] if row["pid"] == pid) / 1e9


def launch_until(job, launch, condition):
    def launch_and_check():
        job(f"for _ in range(3): {launch}")
        return condition()
    wait_until(launch_and_check)


def assert_is_paced(machine, job, launch=LAUNCH, name="q"):
    """Launches until the quota has made the job wait, and has counted more than first estimates could."""
    before = machine.account(name)

    def is_paced():
        now = machine.account(name)
        return (now["wait_seconds"] > before["wait_seconds"] and
                now["gpu_seconds"] > before["gpu_seconds"] + 0.004)
    launch_until(job, launch, is_paced)


def run_up_a_debt(machine, job):
    """At a share of 1%, the next launch would wait for about 30 s."""
    job("cuda.launch(kernel, 300 * MS); cuda.synchronize()")
    wait_until(lambda: machine.account()["gpu_seconds"] > 0.01)


LAUNCHES = {
    "plain": LAUNCH,
    "legacy-stream": "cuda.launch(kernel, 2 * MS)",
    "ex": "cuda.launch(kernel, 2 * MS, stream, 'cuLaunchKernelEx')",
    "multi-device": "cuda.launch(kernel, 2 * MS, stream, 'cuLaunchCooperativeKernelMultiDevice')",
    "cooperative": "cuda.launch(kernel, 2 * MS, stream, 'cuLaunchCooperativeKernel')",
    "per-thread": "cuda.launch(kernel, 2 * MS, 0, 'cuLaunchKernel_ptsz')",
    "by-address": "cuda.launch(kernel, 2 * MS, address=cuda.proc_address('cuLaunchKernel', per_thread=True))",
    "graph": "cuda.call('cuGraphLaunch', graph, stream)",
}


@pytest.mark.parametrize("form", LAUNCHES)
def test_every_way_to_launch_is_paced_and_counted(machine, form):
    job = start(machine, "--compute", "5%")
    job("""
        cuda.begin_capture(stream)
        for _ in range(20):
            cuda.launch(kernel, 100_000, stream)
        graph = cuda.end_capture(stream)""")
    assert_is_paced(machine, job, LAUNCHES[form])
    assert job.finish() == 0 and job.stderr() == []


def test_status_shows_the_share_and_the_waiting(machine):
    assert_is_paced(machine, start(machine, "--compute", "5"))
    text = machine.cli("status", "q").stdout
    assert "compute 5% (cap)" in text and "GPU time" in text and "waited" in text
    assert machine.account()["compute_percent"] == 5


def test_the_last_kernel_before_exit_is_counted(machine):
    job = start(machine, "--compute", "100")
    job("for ns in 1000, 1000, 40 * MS: cuda.launch(cuda.function(), ns, stream); cuda.synchronize()")
    assert job.finish() == 0 and machine.account()["gpu_seconds"] > 0.004


def test_a_thread_with_a_context_of_its_own_is_paced(machine):
    job = start(machine, "--compute", "5")
    job("""
        from concurrent.futures import ThreadPoolExecutor
        thread = ThreadPoolExecutor(1)
        thread.submit(cuda.create_context).result()
        own = thread.submit(cuda.function).result()""")
    assert_is_paced(machine, job, "thread.submit(cuda.launch, own, 2 * MS).result()")


def test_a_stream_of_a_context_that_is_not_current_is_paced(machine):
    job = start(machine, "--compute", "5")
    job("cuda.create_context()")
    assert_is_paced(machine, job)


def test_pacing_outlives_contexts_and_streams(machine):
    job = start(machine, "--compute", "5")
    for _ in range(3):
        job("""
            [cuda.launch(kernel, 100_000, stream) for _ in range(5)]
            cuda.call("cuStreamDestroy_v2", stream)
            cuda.reset()
            cuda.start(); kernel = cuda.function(); stream = cuda.stream()""")
    assert_is_paced(machine, job)


def test_an_inner_share_cannot_lift_an_outer_one(machine):
    job = start(machine, "--compute", "100", before=[CLI, "run", "--name", "outer", "--compute", "5", "--"])
    assert_is_paced(machine, job, name="outer")


def test_a_raised_share_ends_the_wait_for_the_old_one(machine):
    job = start(machine, "--compute", "1")
    run_up_a_debt(machine, job)
    job.send(LAUNCH)
    assert machine.cli("set", "q", "--compute", "90").returncode == 0
    job.receive()
    assert machine.account()["wait_seconds"] < 20


def assert_has_no_debt(machine, job):
    """A job's first launch books time. A foreign timestamp, taken as debt, would cost it 20 s or more."""
    job(LAUNCH)
    assert machine.account()["wait_seconds"] < 15


def test_a_timestamp_of_another_clock_is_no_debt(machine):
    job = start(machine, "--compute", "50")
    set_field(ledger_path(), "gpus[0].paid_until", struct.pack("=q", time.monotonic_ns() + 10**16))
    assert_has_no_debt(machine, job)


def test_processes_in_different_time_namespaces_share_one_clock(machine):
    unshare = ["unshare", "--user", "--map-current-user", "--time", "--monotonic", "25", "--fork"]
    require_success(run(*unshare, "true"), "cannot make a time namespace here")
    here, ahead = start(machine, "--compute", "50"), start(machine, "--compute", "50", inside=unshare)
    for job in ahead, here:
        assert_has_no_debt(machine, job)


def test_each_gpu_has_a_share_of_its_own(machine):
    job = start(machine, "--compute", "1")
    run_up_a_debt(machine, job)
    job("cuda.start(1); cuda.launch(cuda.function(), 1000); cuda.synchronize()")
    assert machine.account(index=1)["wait_seconds"] == 0


def test_burst_takes_an_idle_gpu_and_gives_way_to_a_neighbour(machine):
    job, neighbour = start(machine, "--compute", "10", "--compute-policy", "burst"), machine.worker()
    neighbour(PREPARE)
    job("for _ in range(3): cuda.launch(kernel, 20 * MS, stream); cuda.synchronize()")
    assert machine.account()["wait_seconds"] == 0
    neighbour("cuda.launch(kernel, 600_000 * MS)")
    assert_is_paced(machine, job, "cuda.launch(kernel, 20 * MS, stream)")


@pytest.mark.parametrize("mode", [cuda.GLOBAL, cuda.THREAD_LOCAL, cuda.RELAXED])
def test_capture_is_unbroken_beside_a_paced_thread(machine, mode):
    job = start(machine, "--compute", "50")
    job(f"""
        context = cuda.get("cuCtxGetCurrent")
        stream, busy_stream, done = cuda.stream(True), cuda.stream(True), threading.Event()
        def keep_busy():
            cuda.call("cuCtxSetCurrent", context)
            while not done.is_set():
                cuda.launch(kernel, 100_000, busy_stream)
        busy = threading.Thread(target=keep_busy); busy.start()
        for _ in range(8):
            [cuda.launch(kernel, 100_000, stream) for _ in range(5)]
            cuda.begin_capture(stream, {mode})
            for _ in range(200):
                cuda.launch(kernel, 1000, stream)
            time.sleep(0.005)
            cuda.call("cuGraphLaunch", cuda.end_capture(stream), stream)
        done.set(); busy.join(); cuda.synchronize()""")
    assert job.finish() == 0 and job.stderr() == []
    assert machine.account()["gpu_seconds"] > 0


def test_a_launch_does_not_wait_for_work_that_never_ends(machine):
    job = start(machine, "--compute", "50")
    assert job(f"len([cuda.launch(kernel, {3_600_000 * MS}, stream) for _ in range(3)])") == 3


def test_nccl_kernels_are_neither_paced_nor_charged(machine):
    job = start(machine, "--compute", "1")
    job("""
        waiter = cuda.function("spin_nccl_all_reduce")
        for _ in range(5):
            cuda.launch(waiter, 20 * MS, stream); cuda.synchronize()""")
    job.finish()
    assert machine.account()["wait_seconds"] == 0 and machine.account()["gpu_seconds"] < 0.01


WAITS = {
    "cuStreamWaitEvent": "stream, event, 0",
    "cuStreamWaitValue32_v2": "stream, 0, 1, 0",
    "cuStreamWaitValue64_v2": "stream, 0, 1, 0",
    "cuStreamBatchMemOp_v2": "stream, 0, 0, 0",
    "cuWaitExternalSemaphoresAsync": "0, 0, 0, stream",
    "cuCtxWaitEvent": "context, event",
}


@pytest.mark.parametrize("function", WAITS)
def test_a_wait_between_two_kernels_is_not_charged(machine, function):
    """The stream waits for NCCL's kernel, which is not charged itself."""
    job = start(machine, "--compute", "100")
    job(f"""
        context, other = cuda.get("cuCtxGetCurrent"), cuda.stream(True)
        all_reduce = cuda.function("spin_nccl_all_reduce")
        cuda.launch(all_reduce, 1000, other); cuda.synchronize()
        for wait in 1000, 1000, 200 * MS, 200 * MS:
            [cuda.launch(kernel, 900_000, stream) for _ in range(7)]
            cuda.launch(all_reduce, wait, other); event = cuda.record(other)
            cuda.call("{function}", {WAITS[function]})
            [cuda.launch(kernel, 900_000, stream) for _ in range(3)]
            cuda.synchronize()""")
    assert job.finish() == 0 and 0 < machine.account()["gpu_seconds"] < 0.2


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_stopped_worker_holds_nobody_up(machine, number):
    victim, survivor = (start(machine, "--compute", "20") for _ in range(2))
    pid = victim("os.getpid()")
    victim.send(f"while True: {LAUNCH}")
    wait_until(lambda: machine.account()["wait_seconds"] > 0)
    os.kill(pid, number)
    try:
        survivor(f"for _ in range(10): {LAUNCH}; cuda.synchronize()")
        assert true_seconds(machine, survivor) == pytest.approx(0.02, rel=0.05)
    finally:
        if number == signal.SIGSTOP:
            os.kill(pid, signal.SIGKILL)


def test_there_is_a_pacing_thread_only_with_a_share(machine):
    plain, paced = start(machine, "--memory", "4G", name="plain"), start(machine, "--compute", "50")
    for job in plain, paced:
        job(f"cuda.launch(kernel, {MS}); cuda.synchronize()")
    wait_until(lambda: "gpuquota\n" in paced("threads()"))
    assert len(plain("threads()")) == 2, "the program's, and the one that would suspend it"
    assert machine.account("plain")["gpu_seconds"] == 0


@pytest.mark.parametrize("text, cause", [("0", "1 to 100"), ("101", "1 to 100"), ("0.25", "for a quarter"),
                                         ("half", "not a number"), ("-5", "negative"), ("", "empty")])
def test_a_bad_share_is_refused_with_the_cause(machine, text, cause):
    result = machine.cli("run", "--compute", text, "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (125, "")
    assert "--compute" in result.stderr and cause in result.stderr
