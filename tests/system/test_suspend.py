"""What a suspend and a wake do to a job. test_suspend_idle.py has the automatic ones."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from harness import CONTEXT_BYTES, GIB, MIB, cuda
from harness.host import STAGED_CLI
from harness.machine import NEW_PID_NAMESPACE, hold, preloading
from harness.paths import CLI, LIBRARY, PROGRAMS, SANITIZER_RUNTIME
from harness.process import TIMEOUT, output, poll, wait_until
from harness.suspend import LARGE, await_line, await_state, fill, resume, suspend

SMALL = CONTEXT_BYTES + 64 * MIB
ALL_PASSED = "call 0, table 0, dlsym 0, next 0, proc address 0\n"


@pytest.fixture
def card(new_machine):
    return new_machine("--gpus", "1", "--memory", "2G")


def in_background(machine, *words):
    return subprocess.Popen([*machine.prefix, "--", CLI, *words], env=machine.environment(), text=True,
                            stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)


def assert_is_refused(machine, job, cause):
    before = machine.used()
    result = machine.cli("suspend", "q")
    assert result.returncode == 1 and cause in result.stderr and "it runs on" in result.stderr
    assert job("intact()") and poll(machine.used, before.__eq__) == before
    assert machine.quota()["state"] == "running"


# Suspending and resuming

@pytest.mark.parametrize("flags", [(), ("--reserve", "0=2G"), ("--compute", "30", "--priority", "low")])
def test_the_card_is_empty_while_a_job_is_suspended(machine, flags):
    job = machine.job("2G", flags=flags)
    pid = fill(job)
    before = 2 * GIB if "--reserve" in flags else SMALL
    assert poll(machine.used, before.__eq__) == before
    for _ in range(3):
        job("cuda.launch(kernel, MS, stream)")
        suspend(machine)
        account = machine.account()
        assert machine.used() == account["used_bytes"] == account["reserved_bytes"] == 0
        assert account["suspended_bytes"] == SMALL
        resume(machine)
        assert job("intact()") and machine.count() == machine.figures()[pid] == SMALL
        assert poll(machine.used, before.__eq__) == before and machine.account()["suspended_bytes"] == 0
    assert job("cuda.code_of(cuda.alloc, 2 * GIB)") == cuda.OUT_OF_MEMORY
    assert poll(lambda: machine.quota()["wakes"], (3).__eq__) == machine.quota()["suspends"] == 3


def test_all_processes_go_together_on_all_gpus(machine):
    jobs = [machine.job("2G") for _ in range(3)]
    for gpu, job in enumerate(jobs):
        fill(job, gpu=gpu % 2)
    jobs[0]("cuda.start(1); cuda.call('cuCtxSetCurrent', context)")
    before = machine.used(0), machine.used(1)
    suspend(machine)
    assert (machine.used(0), machine.used(1)) == (0, 0)
    resume(machine)
    assert [job("intact()") for job in jobs] == [True] * 3
    assert poll(lambda: (machine.used(0), machine.used(1)), before.__eq__) == before


def test_an_outer_quota_takes_the_jobs_inside_along(machine):
    inner = [CLI, "run", "--name", "inner", "--reserve", "0=1G", "--"]
    fill(job := machine.job("3G", flags=("--reserve", "0=2G"), inside=inner))
    fill(direct := machine.job())
    suspend(machine)
    assert poll(machine.used, (0).__eq__) == 0
    resume(machine)
    assert job("intact()") and direct("intact()")
    assert poll(machine.used, (2 * GIB).__eq__) == 2 * GIB
    assert machine.account("inner")["reserved_bytes"] == GIB


def test_calls_wait_until_the_job_is_resumed(machine):
    job, late = machine.job("2G"), machine.job("2G")
    fill(job)
    suspend(machine)
    job.send("cuda.synchronize(); intact()")
    late.send("cuda.start() > 0")
    for waiter in job, late:
        await_line(waiter, "its CUDA calls wait for gpuquota resume")
    assert machine.used() == 0 and not job.has_answered() and not late.has_answered()
    resume(machine)
    assert job.receive() and late.receive()


def test_a_busy_job_is_suspended_between_its_calls(machine):
    job = machine.job("2G", flags=("--compute", "90"))
    fill(job)
    job("""
        done, errors = threading.Event(), []
        def work():
            cuda.call("cuCtxSetCurrent", context); own = cuda.stream(True)
            while not done.is_set():
                errors.extend(filter(None, [cuda.code_of(cuda.launch, kernel, 3 * MS, own),
                                            cuda.status("cuStreamSynchronize", own)]))
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads: thread.start()""")
    for _ in range(5):
        suspend(machine)
        assert machine.used() == 0
        resume(machine)
    assert job("done.set(); [thread.join() for thread in threads]; errors, intact()") == ([], True)


def test_the_time_on_the_host_is_not_gpu_time(machine):
    job = machine.job("2G", flags=("--compute", "50"))
    fill(job)
    job("os.environ['GPUSIM_CHECKPOINT_MS'] = '1500'")
    job("for _ in range(20): cuda.launch(kernel, 100000, stream)")
    suspend(machine), resume(machine)
    job("for _ in range(200): cuda.launch(kernel, 100000, stream)\ncuda.synchronize()")
    assert job.finish() == 0 and 0 < machine.account()["gpu_seconds"] < 1.4


def test_a_capture_goes_on_after_a_wake(machine):
    job = machine.job("2G")
    fill(job)
    job("cuda.begin_capture(stream); cuda.launch(kernel, MS, stream)")
    suspend(machine), resume(machine)
    job("cuda.call('cuGraphLaunch', cuda.end_capture(stream), stream); cuda.synchronize()")


def test_priority_holds_after_a_wake(machine):
    job = machine.job("2G", flags=("--priority", "low"))
    fill(job)

    def slices():
        job("cuda.launch(kernel, 1000, stream)")
        return [context["slice_us"] for context in machine.gpu()["contexts"]]
    assert poll(slices, [16].__eq__) == [16]
    suspend(machine), resume(machine)
    assert poll(slices, [16].__eq__) == [16]


@pytest.mark.needs_namespaces
def test_a_job_in_another_pid_namespace(machine):
    job = machine.job("2G", inside=NEW_PID_NAMESPACE)
    fill(job)
    suspend(machine)
    assert machine.used() == 0 and machine.account()["suspended_bytes"] == SMALL
    resume(machine)
    assert job("intact()")


def test_an_ordinary_user_needs_no_privilege(host):
    job = host.worker(STAGED_CLI, "run", "--name", "q", "--memory", "2G", "--", user="alice")
    fill(job)
    output(host.cli("suspend", "q", user="alice"))
    assert host.quota("q", "alice")["gpus"][0]["used_bytes"] == 0
    output(host.cli("resume", "q", user="alice"))
    assert job("intact()")


# Waking needs room

def test_a_wake_waits_for_room_and_says_so(card):
    job, neighbour = card.job("2G"), card.worker()
    fill(job, LARGE)
    suspend(card)
    hold(neighbour, 600)
    command = in_background(card, "resume", "q")
    assert "1.17 GiB on GPU 0: only " in await_line(job, "to wake, this job waits for")
    assert [entry["name"] for entry in card.json("queue")["queue"]] == ["q"]
    assert card.used() == CONTEXT_BYTES + 600 * MIB
    command.kill(), command.communicate()
    neighbour.finish()
    assert job("intact()") and poll(card.used, LARGE.__eq__) == LARGE
    assert card.json("queue") == {"queue": []}


def test_a_waiter_starts_in_the_room_of_a_suspended_job(card):
    for flags in ("--gpus", "1"), ("--memory", "1300M", "--wait"):
        job = card.job(flags=flags)
        fill(job, LARGE)
        waiter = card.job(name="next", flags=(*flags, "--wait"))
        await_line(waiter, "is waiting for")
        suspend(card)
        fill(waiter, LARGE)
        command = in_background(card, "resume", "q")
        await_line(job, "to wake, this job waits for")
        waiter.finish()
        command.communicate(timeout=TIMEOUT)
        assert command.returncode == 0 and job("intact()") and job.finish() == 0


def test_a_job_that_has_filled_the_card_wakes_on_it(card):
    job = card.job()
    fill(job)
    job("while not cuda.code_of(cuda.alloc, 2 * MIB): pass")
    suspend(card), resume(card)
    assert job("intact()")


def test_requests_that_fail_during_the_restore_are_repeated(machine):
    """The reservation covers the restore, so it takes a driver that refuses memory which it has."""
    job = machine.job("2G")
    fill(job)
    job("os.environ['GPUSIM_RESTORE_REFUSALS'] = '2000'")
    suspend(machine), resume(machine)
    assert job("intact()") and machine.agreed() == SMALL and machine.account()["driver_failures"] == 0


def test_a_lowered_limit_does_not_keep_a_job_from_waking(machine):
    job = machine.job("2G")
    fill(job, LARGE)
    suspend(machine)
    output(machine.cli("set", "q", "--memory", "600M"))
    resume(machine)
    assert job("intact()") and job("cuda.code_of(cuda.alloc, 2 * MIB)") == cuda.OUT_OF_MEMORY


def test_a_process_wakes_without_room_for_a_job_inside_that_stays_suspended(card):
    fill(direct := card.job())
    fill(card.job(inside=[CLI, "run", "--name", "inner", "--"]), LARGE)
    suspend(card, "inner"), suspend(card)
    hold(card.worker(), 600)
    resume(card)
    assert direct("intact()") and card.quota("inner")["state"] == "suspended"


def test_a_program_that_has_used_up_its_descriptors_wakes_and_is_counted(machine):
    fill(job := machine.job("1300M"), LARGE)
    job("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))")
    suspend(machine)
    job("""
        taken = []
        try:
            while True: taken.append(os.dup(2))
        except OSError:
            pass""")
    resume(machine)
    assert job("intact()")
    assert (machine.count(), job("cuda.code_of(cuda.alloc, GIB)")) == (LARGE, cuda.OUT_OF_MEMORY)


def test_many_swaps_leak_nothing(machine):
    fill(job := machine.job("2G"))
    counts = []
    for _ in range(12):
        suspend(machine), resume(machine)
        counts.append(job("intact() and len(os.listdir('/proc/self/fd'))"))
    assert 0 < min(counts[-3:]) <= max(counts[:3]) and len(machine.account()["processes"]) == 1


# What cannot be suspended

@pytest.mark.parametrize("code, cause", [
    ("cuda.alloc_managed(2 * MIB)", "uses managed memory"),
    ("cuda.vmm_export(cuda.vmm_create(2 * MIB))", "shares GPU memory"),
    ("cuda.ipc_export(data)", "shares GPU memory"),
    ("c = rm.Client(); c.allocate(2 * MIB); c.engine(rm.GRAPHICS)", "uses the GPU for graphics"),
    ("import mmap, tempfile; f = tempfile.NamedTemporaryFile(prefix='nccl-', dir='/dev/shm'); f.truncate(1)\n"
     "m = mmap.mmap(f.fileno(), 1); f.close()", "uses NCCL with other processes"),
    ("os.environ['GPUSIM_PROFILER'] = '1'", "such as a profiler"),
    ("os.environ['GPUSIM_FAIL_CHECKPOINTS'] = '1'", "could not be checkpointed by the driver"),
])
def test_one_process_that_cannot_be_suspended_is_named_and_all_run_on(machine, code, cause):
    other, job = (machine.job("2G", flags=("--reserve", "0=2G")) for _ in range(2))
    fill(other)
    pid = fill(job)
    job(code + "; None")
    on_card = 2 * GIB - machine.account()["managed_bytes"]  # its pages are not on the card yet
    assert poll(machine.used, on_card.__eq__) == on_card
    assert_is_refused(machine, job, cause)
    assert other("intact()") and f"process {pid} " in machine.cli("status", "q").stdout


def test_an_old_driver(new_machine):
    machine = new_machine("--driver", "550")
    job = machine.job("2G")
    fill(job)
    assert_is_refused(machine, job, "570 or later")


def test_a_mig_instance(new_machine):
    machine = new_machine("--gpus", "1", "--mig", "0=4G,4G")
    job = machine.job("2G")
    fill(job)
    assert_is_refused(machine, job, "uses a MIG instance")


def test_more_than_the_machine_has(new_machine):
    machine = new_machine("--memory", "2T")
    job = machine.job()
    fill(job)
    job(f"cuda.alloc({os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE')})")
    assert_is_refused(machine, job, "of host memory, and ")


@pytest.mark.parametrize("files", [
    {"memory.max": 700 * MIB, "memory.current": 400 * MIB, "memory.stat": "anon 1\ninactive_file 104857600"},
    {"memory.max": "max", "memory.high": 400 * MIB}])
def test_more_than_the_cgroup_allows(host, files):
    host.hide("/sys/fs/cgroup")
    for name, text in files.items():
        host.write(f"/sys/fs/cgroup/{name}", f"{text}\n")
    job = host.worker(STAGED_CLI, "run", "--name", "q", "--")
    fill(job)
    result = host.cli("suspend", "q")
    assert result.returncode == 1 and "its cgroup has 400 MiB available" in result.stderr and job("intact()")


@pytest.mark.skipif(bool(SANITIZER_RUNTIME), reason="ASan maps terabytes")
def test_more_than_ulimit_allows(machine):
    job = machine.job("2G")
    pid = fill(job)
    mapped = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    job(f"import resource; resource.setrlimit(resource.RLIMIT_AS, ({mapped + 300 * MIB},) * 2)")
    assert_is_refused(machine, job, "ulimit -v")


def test_a_call_that_outlasts_the_first_attempt_is_waited_for(machine):
    job = machine.job("2G")
    fill(job)
    job("cuda.launch(kernel, 2500 * MS, stream); waiter = threading.Thread(target=lambda: "
        "cuda.call('cuStreamSynchronize', stream)); waiter.start()")
    suspend(machine), resume(machine)
    assert job("waiter.join(); intact()")


# A suspended job

def test_it_can_fork_and_the_child_gets_no_copy(machine):
    job = machine.job("2G")
    fill(job)
    job("cuda.call('cuMemsetD8_v2', data + 64, 1, size - 128)")
    suspend(machine)
    child = """
        def anonymous():
            return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) * KIB
        before = anonymous()
        if not (child := os.fork()):
            os._exit(cuda.status("cuCtxSynchronize") + 100 * (anonymous() > before - 32 * MIB))
        os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])"""
    assert job(child) == cuda.NOT_INITIALIZED
    resume(machine)
    assert job("intact()") and job("anonymous() < before + 32 * MIB")


def test_it_can_exit_without_waking(machine):
    job = machine.job("2G")
    fill(job)
    job("ctypes.CDLL(None).__cxa_atexit(cuda.load().cuMemFree_v2, ctypes.c_uint64(data), None)")
    job("""
        class Tensor:
            def __del__(self, free=cuda.load().cuMemFree_v2, at=ctypes.c_uint64(data)): free(at)
        os.tensor = Tensor()""")
    suspend(machine)
    assert job.finish() == 0 and machine.used() == 0 and machine.quota()["state"] == "ended"
    again = machine.job("2G")
    fill(again)
    assert machine.quota()["state"] == "running", "a new run of that name does not inherit the suspend"


def test_one_process_can_be_killed_and_the_others_wake(machine):
    survivor, victim = machine.job("2G"), machine.job("2G")
    fill(survivor)
    pid = fill(victim)
    victim("if not os.fork(): time.sleep(1000)")
    suspend(machine)
    os.kill(pid, signal.SIGKILL)
    assert poll(lambda: machine.account()["suspended_bytes"], SMALL.__eq__) == SMALL
    resume(machine)
    assert survivor("intact()") and poll(machine.used, SMALL.__eq__) == SMALL
    output(machine.cli("kill", "q", "--signal", "KILL"))


def test_killing_the_command_midway_leaves_a_job_that_can_be_resumed(machine):
    job = machine.job("2G")
    fill(job)
    job("os.environ.update(GPUSIM_CHECKPOINT_MS='1000', GPUSIM_RESTORE_MS='1000')")
    for verb, has_begun, state in [("suspend", lambda: job("cuda.checkpoint_state()"), "suspended"),
                                   ("resume", machine.used, "running")]:
        command = in_background(machine, verb, "q")
        wait_until(has_begun)
        command.kill(), command.communicate()
        await_state(machine, state)
    assert job("intact()")


# The gate

@pytest.mark.parametrize("how", [["gated"], ["load_plugin", "local", "libgated_plugin.so"],
                                 ["load_plugin", "deep", "libgated_plugin.so"],
                                 ["load_plugin", "namespace", "libgated_plugin.so"]],
                         ids=lambda how: how[-2:][0])
def test_every_way_to_a_function_passes_the_gate(machine, how):
    command = [PROGRAMS / word if "_" in word or word == "gated" else word for word in how]
    result = machine.cli("run", "--name", "q", "--idle-suspend", "0.05s", "--", *command)
    assert output(result) == ALL_PASSED
    assert machine.quota()["wakes"] >= 5


def test_two_copies_of_the_library_make_one_gate(machine, tmp_path):
    copy = shutil.copy(LIBRARY, tmp_path / "libother.so")
    result = machine.cli("run", "--idle-suspend", "0.05s", "--", *preloading(copy), PROGRAMS / "gated")
    assert output(result) == ALL_PASSED
