"""The compute share, end to end, judged by the simulated GPU's own clock.

A busy machine can only slow a job down. So these tests bound what a job gets from above, and check what the
quota counted. How close the share comes is a matter for bench/share.py.
"""

import os
import signal
import time

import pytest
from harness import MS, cuda
from harness.paths import CLI
from harness.process import wait_until

CREDIT = 0.1
PREPARE = """
    import threading
    cuda.start(); kernel = cuda.function(); stream = cuda.stream()
    def repeat(launch, seconds):
        start = time.monotonic()
        while time.monotonic() < start + seconds:
            launch()
        cuda.synchronize()
        return time.monotonic() - start
    def threads():
        return sorted(open(f"/proc/self/task/{task}/comm").read() for task in os.listdir("/proc/self/task"))
"""


def start(machine, *flags, name="q", before=()):
    job = machine.worker(*before, CLI, "run", "--name", name, *flags, "--")
    job(PREPARE)
    return job


def true_seconds(machine, job, minor=0):
    pid = job("os.getpid()")
    return sum(row["gpu_time_ns"] for row in machine.gpu(minor)["processes"] if row["pid"] == pid) / 1e9


def assert_within(share, used, elapsed, slack=0.03):
    assert 0 < used <= share * (elapsed + CREDIT) * 1.15 + slack


LAUNCHES = {
    "short": "cuda.launch(kernel, 50_000, stream)",
    "long": f"cuda.launch(kernel, {20 * MS}, stream)",
    "legacy-stream": f"cuda.launch(kernel, {MS})",
    "ex": f"cuda.launch(kernel, {MS}, stream, 'cuLaunchKernelEx')",
    "cooperative": f"cuda.launch(kernel, {MS}, stream, 'cuLaunchCooperativeKernel')",
    "per-thread": f"cuda.launch(kernel, {MS}, 0, 'cuLaunchKernel_ptsz')",
    "by-address": f"cuda.launch(kernel, {MS}, address=cuda.proc_address('cuLaunchKernel', per_thread=True))",
    "graph": "cuda.call('cuGraphLaunch', graph, stream)",
    "two-streams": f"[cuda.launch(kernel, {MS}, each) for each in (stream, other)]",
}


@pytest.mark.parametrize("form", LAUNCHES)
def test_every_way_to_launch_is_paced_and_counted(machine, form):
    job = start(machine, "--compute", "25%")
    job(f"""
        other = cuda.stream()
        cuda.begin_capture(stream)
        for _ in range(300):
            cuda.launch(kernel, {MS // 100}, stream)
        graph = cuda.end_capture(stream)""")
    elapsed = job(f"repeat(lambda: {LAUNCHES[form]}, 0.6)")
    used = true_seconds(machine, job)
    assert_within(0.25, used, elapsed)
    assert job.finish() == 0
    account = machine.account()
    assert account["compute_percent"] == 25
    assert used * 0.8 <= account["gpu_seconds"] <= max(2 * used, 0.3)


def test_waiting_is_counted_and_shown(machine):
    job = start(machine, "--compute", "10")
    elapsed = job(f"repeat(lambda: cuda.launch(kernel, {10 * MS}, stream), 0.8)")
    assert 0.2 < machine.account()["wait_seconds"] < elapsed
    text = machine.cli("status", "q").stdout
    assert "compute 10% (cap)" in text and "GPU time" in text and "waited" in text


def test_a_kernel_that_grows_cannot_run_up_a_long_queue(machine):
    job = start(machine, "--compute", "50")
    job("repeat(lambda: cuda.launch(kernel, 100_000, stream), 0.2)")
    queued = job(f"""
        end, queued = time.monotonic() + 0.4, 0
        while time.monotonic() < end:
            cuda.launch(kernel, {1000 * MS}, stream); queued += 1
        queued""")
    # 20 ms queued, an open batch of 2 and an unmeasured run of 3, at a guess of half the old cost or more.
    assert queued <= 25_000 / 50  # without the bound, the driver's queue of 1,024 fills


HARD_TO_GUESS = {
    # The simulator runs streams in order: the second kernel's events look like those of a parallel one.
    "parallel": f"cuda.launch(kernel, {MS}, stream), cuda.launch(kernel, 1, other), cuda.synchronize()",
    "long-and-short": f"[(cuda.launch(kernel, ns, stream), cuda.synchronize()) for ns in ({5 * MS}, 20_000)]",
    "always-new": f"cuda.launch(cuda.function(), {5 * MS}, stream)",
    "always-new-and-awaited": f"cuda.launch(cuda.function(), {20 * MS}, stream), cuda.synchronize()",
}


@pytest.mark.parametrize("form", HARD_TO_GUESS)
def test_the_share_holds_where_guesses_fail(machine, form):
    job = start(machine, "--compute", "25")
    job("other = cuda.stream()")
    elapsed = job(f"repeat(lambda: ({HARD_TO_GUESS[form]}), 1.5)")
    assert_within(0.25, true_seconds(machine, job), elapsed, slack=0.25)


def test_a_cheap_kernel_that_grows_late_in_a_loop_is_found_out(machine):
    job = start(machine, "--compute", "10")
    job("""
        growing = cuda.function("spin_growing")
        def step(ns):
            for _ in range(4):
                cuda.launch(kernel, 3000, stream); time.sleep(20e-6)
            cuda.launch(growing, ns, stream); cuda.synchronize()
        for _ in range(20):
            step(3000)""")
    job(f"repeat(lambda: step({5 * MS}), 4)")
    before = true_seconds(machine, job)
    elapsed = job(f"repeat(lambda: step({5 * MS}), 1)")
    assert_within(0.1, true_seconds(machine, job) - before, elapsed)


def test_inner_quotas_take_equal_turns_of_an_outer_share(machine):
    outer = [CLI, "run", "--name", "outer", "--compute", "25", "--"]
    jobs = [start(machine, "--compute", "50", name=name, before=outer) for name in "ab"]
    for job, length in zip(jobs, (MS // 2, 50 * MS)):
        job.send(f"repeat(lambda: cuda.launch(kernel, {length}, stream), 2)")
    for job in jobs:
        job.receive()
    used = [true_seconds(machine, job) for job in jobs]
    assert min(used) > sum(used) / 5


def test_workers_share_one_share_and_none_starves(machine):
    jobs = [start(machine, "--compute", "25") for _ in range(2)]
    began = time.monotonic()
    for job, length in zip(jobs, (MS // 5, 10 * MS)):
        job.send(f"repeat(lambda: cuda.launch(kernel, {length}, stream), 1.5)")
    for job in jobs:
        job.receive()
    elapsed = time.monotonic() - began
    used = [true_seconds(machine, job) for job in jobs]
    assert_within(0.25, sum(used), elapsed, slack=0.1)
    assert min(used) > sum(used) / 8


def test_threads_and_contexts_share_it_too(machine):
    job = start(machine, "--compute", "20")
    elapsed = job(f"""
        def in_own_context():
            cuda.create_context()
            own = cuda.function()
            repeat(lambda: cuda.launch(own, {MS}), 0.6)
        began = time.monotonic()
        others = [threading.Thread(target=in_own_context) for _ in range(3)]
        [other.start() for other in others], [other.join() for other in others]
        time.monotonic() - began""")
    assert_within(0.2, true_seconds(machine, job), elapsed, slack=0.06)


def test_idle_time_between_two_threads_on_one_stream_is_not_charged(machine):
    """As PyTorch's forward and backward passes are."""
    job = start(machine, "--compute", "100")
    job(f"""
        from concurrent.futures import ThreadPoolExecutor
        other = ThreadPoolExecutor(1)
        other.submit(cuda.call, "cuCtxSetCurrent", cuda.get("cuCtxGetCurrent")).result()
        long_one = cuda.function("spin_long")
        for count in range(20, 8, -1):
            cuda.launch(long_one, {5 * MS}, stream)
            other.submit(lambda: [cuda.launch(kernel, 200_000, stream) for _ in range(count)]).result()
            cuda.synchronize(); time.sleep(0.1)""")
    used = true_seconds(machine, job)
    job.finish()
    assert machine.account()["gpu_seconds"] < used + 0.15  # it was idle for 1.2 s


def test_a_stream_of_a_context_that_is_not_current_is_paced(machine):
    job = start(machine, "--compute", "25")
    job("cuda.create_context()")
    elapsed = job(f"""repeat(lambda: (cuda.launch(kernel, {5 * MS}, stream),
                                    cuda.call("cuStreamSynchronize", stream)), 0.6)""")
    assert_within(0.25, true_seconds(machine, job), elapsed)


def test_a_raised_share_ends_the_wait_for_the_old_one(machine):
    job = start(machine, "--compute", "1")
    job(f"cuda.launch(kernel, {300 * MS}); cuda.synchronize()")  # a debt of 30 s
    wait_until(lambda: machine.account()["gpu_seconds"] > 0.25)
    job.send(f"cuda.launch(kernel, {MS})")
    assert machine.cli("set", "q", "--compute", "90").returncode == 0
    job.receive()
    assert machine.account()["wait_seconds"] < 20


def test_each_gpu_has_a_share_of_its_own(machine):
    job = start(machine, "--compute", "1")
    job(f"cuda.launch(kernel, {200 * MS}); cuda.synchronize()")  # a debt of 20 s on the first GPU
    wait_until(lambda: machine.account()["gpu_seconds"] > 0.15)
    job("cuda.start(1); cuda.launch(cuda.function(), 1000); cuda.synchronize()")
    assert machine.account(index=1)["wait_seconds"] == 0


def test_a_neighbours_slices_are_not_charged(machine):
    neighbour = machine.worker()
    neighbour(PREPARE)
    neighbour(f"cuda.launch(kernel, {600_000 * MS})")
    job = start(machine, "--compute", "30")
    job(f"repeat(lambda: cuda.launch(kernel, {40 * MS}, stream), 2)")
    used = true_seconds(machine, job)
    job.finish()
    assert used * 0.6 < machine.account()["gpu_seconds"] < used * 1.5  # by the clock it took twice as long


def test_burst_takes_an_idle_gpu_and_gives_way_to_a_neighbour(machine):
    job, neighbour = start(machine, "--compute", "10", "--compute-policy", "burst"), machine.worker()
    neighbour(PREPARE)
    load = f"repeat(lambda: cuda.launch(kernel, {20 * MS}, stream), 1)"
    job(load)
    assert true_seconds(machine, job) > 0.5
    neighbour(f"cuda.launch(kernel, {600_000 * MS})")
    job(load)
    before = true_seconds(machine, job)
    elapsed = job(load)
    assert true_seconds(machine, job) - before < 0.3 * elapsed  # unpaced, it would have half


def test_an_inner_share_cannot_lift_an_outer_one(machine):
    job = start(machine, "--compute", "90", before=[CLI, "run", "--name", "outer", "--compute", "20", "--"])
    elapsed = job(f"repeat(lambda: cuda.launch(kernel, {MS}, stream), 0.6)")
    assert_within(0.2, true_seconds(machine, job), elapsed)


def test_a_light_service_is_not_delayed(machine):
    job = start(machine, "--compute", "50")
    job(f"for _ in range(30): cuda.launch(kernel, {MS // 2}, stream); cuda.synchronize(); time.sleep(0.02)")
    assert machine.account()["wait_seconds"] == 0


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
        for _ in range(20):
            [cuda.launch(kernel, 100_000, stream) for _ in range(5)]
            cuda.begin_capture(stream, {mode})
            for _ in range(200):
                cuda.launch(kernel, 1000, stream)
            time.sleep(0.005)
            cuda.call("cuGraphLaunch", cuda.end_capture(stream), stream)
        done.set(); busy.join(); cuda.synchronize()""")
    assert machine.account()["gpu_seconds"] > 0 and job.stderr() == []


def test_the_gate_does_not_wait_for_work_that_never_ends(machine):
    job = start(machine, "--compute", "50")
    assert job(f"len([cuda.launch(kernel, {3_600_000 * MS}, stream) for _ in range(3)])") == 3


def test_nccl_kernels_are_neither_paced_nor_charged(machine):
    job = start(machine, "--compute", "1")
    job(f"""
        waiter = cuda.function("spin_nccl_all_reduce")
        for _ in range(5):
            cuda.launch(waiter, {50 * MS}, stream); cuda.synchronize()""")
    job.finish()
    assert machine.account()["wait_seconds"] == 0 and machine.account()["gpu_seconds"] < 0.01


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_stopped_worker_holds_nobody_up(machine, blow):
    victim, survivor = (start(machine, "--compute", "50") for _ in range(2))
    pid = victim("os.getpid()")
    victim.send(f"repeat(lambda: cuda.launch(kernel, {MS}, stream), 600)")
    wait_until(lambda: machine.account()["wait_seconds"] > 0)
    os.kill(pid, blow)
    try:
        survivor(f"[cuda.launch(kernel, {MS}, stream) for _ in range(100)]; cuda.synchronize()")
        assert true_seconds(machine, survivor) == pytest.approx(0.1, rel=0.05)
    finally:
        if blow == signal.SIGSTOP:
            os.kill(pid, signal.SIGKILL)


def test_pacing_outlives_contexts_and_streams(machine):
    job = start(machine, "--compute", "25")
    for _ in range(3):
        job(f"""
            [cuda.launch(kernel, {MS}, stream) for _ in range(5)]
            cuda.call("cuStreamDestroy_v2", stream)
            cuda.reset()
            cuda.start(); kernel = cuda.function(); stream = cuda.stream()""")
    before = true_seconds(machine, job)
    elapsed = job(f"repeat(lambda: cuda.launch(kernel, {MS}, stream), 0.6)")
    assert_within(0.25, true_seconds(machine, job) - before, elapsed)


def test_there_is_a_thread_only_with_a_share(machine):
    plain, paced = start(machine, "--memory", "4G", name="plain"), start(machine, "--compute", "50")
    for job in plain, paced:
        job(f"cuda.launch(kernel, {MS}); cuda.synchronize()")
    wait_until(lambda: "gpuquota\n" in paced("threads()"))
    assert len(plain("threads()")) == 1
    assert machine.account("plain")["gpu_seconds"] == 0


@pytest.mark.parametrize("text, cause", [("0", "1 to 100"), ("101", "1 to 100"), ("0.25", "for a quarter"),
                                         ("half", "not a number"), ("-5", "negative"), ("", "empty")])
def test_a_bad_share_is_refused_with_the_cause(machine, text, cause):
    result = machine.cli("run", "--compute", text, "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (125, "")
    assert "--compute" in result.stderr and cause in result.stderr
