"""A suspended job is off the card, loses nothing, and goes on where it was."""
import contextlib
import json
import math
import os
import random
import re
import resource
import signal
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import GIB, KIB, MIB
from harness.gpu import ANSWER_SECONDS, NCCL_SETTINGS, WORKLOADS, mib, python_workload, record, settled
from harness.paths import CLI
from harness.process import poll, run

SUSPENDS = int(os.environ.get("GPU_TEST_SUSPENDS", 50))
LEFT_ON_THE_CARD = 16 * MIB
DATA = 256 * MIB


class Job:
    """A quota, and the commands that suspend and resume it."""

    def __init__(self, machine, *options, memory="4G"):
        self.machine = machine
        self.quota = machine.quota("--memory", memory, *options)
        self.start = self.quota.start

    def start_keeper(self, api, size=DATA):
        needs = [] if api == "driver" else [api, "numpy"]
        workload = self.start(python_workload("keepers.py", api, needs=needs))
        workload.ask("fill", size)
        return workload

    def start_lanes(self, route, descriptors=()):
        workload = self.quota.start_cuda(descriptors=descriptors)
        workload.ask("lanes", route)
        return workload

    def command(self, verb):
        return run(CLI, verb, self.quota.name, env=self.machine.environment, timeout=ANSWER_SECONDS)

    def status(self):
        [quota] = json.loads(self.machine.output([CLI, "status", self.quota.name, "--json"]))["quotas"]
        return quota

    def is_off_the_card(self):
        return self.quota.oracle.total() <= LEFT_ON_THE_CARD

    def expect_suspended(self):
        """Waits until both the driver and `status` say so, and returns the status."""
        assert poll(self.is_off_the_card, timeout=ANSWER_SECONDS / 2), \
            f"the driver still counts {self.quota.oracle.by_process()}"
        status = settled(self.status, lambda status: status["state"] == "suspended")
        assert status["state"] == "suspended"
        return status

    def suspend(self):
        result = self.command("suspend")
        assert result.returncode == 0, result.stderr
        return self.expect_suspended()

    def resume(self):
        result = self.command("resume")
        assert result.returncode == 0, result.stderr

    def survive_or_refuse(self, *causes):
        """Suspends and resumes, unless that is refused for one of the causes. Says which it was."""
        result = self.command("suspend")
        if result.returncode == 0:
            self.expect_suspended()
            self.resume()
            return "worked"
        assert result.returncode == 1 and any(cause in result.stderr for cause in causes), result.stderr
        assert self.status()["state"] == "running"
        return result.stderr.strip()

    def swap_times(self):
        status, keys = self.status(), ("suspends", "wakes", "last_suspend_seconds", "last_wake_seconds")
        return {key: status[key] for key in keys}


def expect_intact(keeper):
    answer = keeper.ask("check")
    assert answer["intact"], answer


def process_bytes(pid, field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) * KIB


# Busy jobs and frameworks

def train_with_suspends(machine, title, suspends, options=(), settings=None):
    job = Job(machine, *options)
    ours, theirs = machine.folder / "suspended.losses", machine.folder / "bare.losses"
    trainer = job.start(python_workload("training.py", str(ours), needs=["torch"]), settings)
    bare = machine.start(python_workload("training.py", str(theirs)), settings)
    trainer.send("init"), bare.send("init")
    trainer.receive(), bare.receive()

    def steps():
        return ours.read_text().count("\n")

    def expect_progress(when):
        # One loss may have been on its way to the file when the job was suspended.
        enough = steps() + 2
        poll(lambda: steps() >= enough or trainer.has_answered(), timeout=ANSWER_SECONDS / 2)
        assert not trainer.has_answered(), f"the training ended {when}: {trainer.receive()}"
        assert steps() >= enough, f"the training stands still {when}: {trainer.describe()}"

    trainer.send("train-on")
    expect_progress("at its start")
    suspended_at, seconds = [], []
    for number in range(1, suspends + 1):
        time.sleep(random.uniform(0, 0.1))
        began = time.monotonic()
        job.suspend()
        suspended_at.append(steps())
        job.resume()
        seconds.append(time.monotonic() - began)
        bare.send("train-to", suspended_at[-1])  # it keeps pace, so that little is left for the end
        expect_progress(f"after suspend {number}")
    total = trainer.ask("stop")["steps"]
    for _ in suspended_at:
        bare.receive()
    bare.ask("train-to", total)
    trainer.ask("end-workers"), bare.ask("end-workers")

    losses, expected = ours.read_text().split(), theirs.read_text().split()
    times = job.swap_times()
    record(title, steps=total, median_round_s=f"{statistics.median(seconds):.2f}",
           longest_round_s=f"{max(seconds):.2f}", **times)
    assert len(losses) == len(expected) == total > suspended_at[-1]
    assert all(math.isfinite(float.fromhex(loss)) for loss in expected) and len(set(expected)) > total / 2
    wrong = [step for step in range(total) if losses[step] != expected[step]]
    assert not wrong, f"the losses differ from step {wrong[0]}; the suspends were at {suspended_at}"
    assert times["suspends"] == times["wakes"] == suspends


@pytest.mark.lengthy
def test_training_gives_the_same_losses_bit_for_bit(machine):
    train_with_suspends(machine, "suspended training", SUSPENDS)


@pytest.mark.lengthy
@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"],
                         ids=["expandable", "async"])
def test_training_with_a_share_a_priority_and_a_reservation(machine, allocator):
    train_with_suspends(machine, f"suspended {allocator}", min(SUSPENDS, 3),
                        ["--compute", "50", "--priority", "low", "--reserve", "3G"],
                        {"PYTORCH_CUDA_ALLOC_CONF": allocator})


@pytest.mark.lengthy
@pytest.mark.parametrize("api", ["jax", "cupy"])
def test_a_framework_waits_while_held_and_survives(machine, api):
    job = Job(machine)
    keeper = job.start_keeper(api, 64 * MIB)
    job.suspend()
    keeper.send("check")
    time.sleep(0.5)
    assert not keeper.has_answered(), f"it ran while it was held: {keeper.receive()}"
    assert job.is_off_the_card()
    job.resume()
    assert keeper.receive()["intact"]
    job.suspend()
    job.resume()
    expect_intact(keeper)
    record(f"suspended {api}", **job.swap_times())


@pytest.mark.lengthy
def test_one_nccl_rank_survives(machine):
    job = Job(machine)
    rank = job.start(python_workload("ranks.py", needs=["torch"]), NCCL_SETTINGS)
    rank.ask("init", 0, 1, machine.folder / "rendezvous")
    job.suspend()
    job.resume()
    assert rank.ask("reduce")["rounds"] == 2


# The first call after an idle suspend

ROUTES = ["linked", "looked-up", "runtime"]
WAKING_CALLS = {
    "work": ["launch", "memset", "copy", "free"],
    "objects": ["allocate", "allocate-host", "create-event", "create-stream", "release-context"],
    "waits": ["synchronize-context", "synchronize-stream", "synchronize-event", "query-stream",
              "query-event"],
}
QUERIES = ["memory-info", "device-attribute", "device-name", "get-device", "set-current", "total-memory",
           "pointer-attribute"]
NOT_IN_THE_RUNTIME = {"release-context", "total-memory"}


def calls_of(route, calls):
    return [call for call in calls if route != "runtime" or call not in NOT_IN_THE_RUNTIME]


@pytest.mark.parametrize("group", WAKING_CALLS)
@pytest.mark.parametrize("route", ROUTES)
def test_a_call_from_eight_threads_wakes_the_job(machine, route, group):
    job = Job(machine, "--idle-suspend", "0.2s")
    workload = job.start_lanes(route)
    seconds = {}
    for call in calls_of(route, WAKING_CALLS[group]):
        print("first call:", call)
        wakes = job.expect_suspended()["wakes"]
        began = time.monotonic()
        workload.ask("first-call", call)
        seconds[call] = f"{time.monotonic() - began:.2f}"
        assert settled(lambda: job.status()["wakes"], lambda now: now > wakes) > wakes, f"{call} did not wake"
        workload.ask("verify")
    record(f"first call, {route}", **seconds)


@pytest.mark.parametrize("route", ROUTES)
def test_queries_from_eight_threads_do_not_wake_the_job(machine, route):
    job = Job(machine, "--idle-suspend", "0.2s")
    workload = job.start_lanes(route)
    woke = []
    for call in calls_of(route, QUERIES):
        wakes = job.expect_suspended()["wakes"]
        workload.ask("first-call", call)
        if not job.is_off_the_card() or job.status()["wakes"] != wakes:
            woke.append(call)
    job.expect_suspended()
    workload.ask("verify")
    record(f"queries, {route}", woke=",".join(woke) or "none")
    # The runtime's other queries may use driver calls that are not among those answered in sleep.
    assert "memory-info" not in woke if route == "runtime" else not woke, woke


@pytest.mark.lengthy
def test_pytorch_asks_for_memory_in_its_sleep_and_wakes_in_cublas(machine):
    job = Job(machine, "--idle-suspend", "0.5s")
    keeper = job.start_keeper("torch", 64 * MIB)
    total = keeper.ask("memory")["total"]
    for _ in "cuBLAS starts", "cuBLAS has its handle":
        wakes = job.expect_suspended()["wakes"]
        memory = keeper.ask("memory")
        assert 0 < memory["free"] <= memory["total"] == total
        assert job.is_off_the_card() and job.status()["wakes"] == wakes, "mem_get_info woke the job"
        assert keeper.ask("multiply")["right"]
    expect_intact(keeper)
    record("first call, cuBLAS", **job.swap_times())


@pytest.mark.lengthy
def test_a_compiled_kernel_wakes_the_job(machine):
    job = Job(machine, "--idle-suspend", "3s")
    keeper = job.start_keeper("torch", 64 * MIB)
    for _ in "it is compiled", "Triton's launcher is the first to call":
        assert keeper.ask("compiled")["right"]
        job.expect_suspended()
    expect_intact(keeper)


@pytest.mark.lengthy
def test_a_profiler_works_through_the_gate_and_a_suspend_works_or_is_refused(machine):
    job = Job(machine)
    keeper = job.start_keeper("torch", 64 * MIB)
    bare = machine.start(python_workload("keepers.py", "torch"))
    bare.ask("fill", 64 * MIB)
    seen = []
    for workload in keeper, bare:
        workload.ask("start-profiler")
        assert workload.ask("multiply")["right"]
        seen.append(workload.ask("stop-profiler")["products"])
    assert seen[0] == seen[1] > 0
    keeper.ask("start-profiler")
    outcome = job.survive_or_refuse("a profiler")
    assert keeper.ask("multiply")["right"]
    record("suspend, profiling", outcome=repr(outcome), **keeper.ask("stop-profiler"))
    expect_intact(keeper)


@pytest.mark.lengthy
@pytest.mark.parametrize("kind", ["prompt", "jupyter"])
def test_an_interactive_session_left_idle_keeps_its_tensors(machine, kind):
    python_workload("protocol.py", needs=["torch"])  # skips without it
    first_cell = f"import sys; sys.path.append({str(WORKLOADS)!r}); from protocol import send; send({{}})"
    if kind == "jupyter":
        command = python_workload("notebook_client.py", first_cell, needs=["ipykernel", "jupyter_client"])
    else:
        report_errors = "sys.excepthook = lambda _, error, __: send({'error': repr(error)})"
        command = [sys.executable, "-i", "-c", f"{first_cell}; {report_errors}"]
    job = Job(machine, "--idle-suspend", "0.5s")
    session = job.start(command, {"IPYTHONDIR": str(machine.folder / "ipython")})
    session.ask("import torch; twin = torch.randn(1 << 24); tensor = twin.cuda(); send({})")
    for _ in range(2):
        wakes = job.expect_suspended()["wakes"]
        assert session.ask("send({'sum': 1 + 1})")["sum"] == 2
        assert job.status()["wakes"] == wakes, "a cell without GPU work woke the job"
        assert session.ask("tensor += 1; twin += 1; send({'same': torch.equal(tensor.cpu(), twin)})")["same"]
    record(f"idle {kind}", **job.swap_times())


# What may be refused

def test_managed_memory_works_or_is_refused_and_every_process_runs_on(machine):
    job = Job(machine)
    plain, managed = job.start_keeper("driver"), job.start_keeper("driver")
    managed.ask("fill-managed", 64 * MIB)
    outcome = job.survive_or_refuse("managed memory")
    expect_intact(plain), expect_intact(managed)
    record("suspend, managed memory", outcome=repr(outcome))


@pytest.mark.lengthy
@pytest.mark.parametrize("activity", ["idle", "busy"])
def test_two_nccl_ranks_work_or_are_refused(machine, activity):
    job = Job(machine, memory="8G")
    ranks = [job.start(python_workload("ranks.py", needs=["torch"]), NCCL_SETTINGS) for _ in range(2)]
    for number, rank in enumerate(ranks):
        rank.send("init", number, len(ranks), machine.folder / "rendezvous")
    for rank in ranks:
        rank.receive()
    if activity == "busy":
        for rank in ranks:
            rank.send("reduce-on")
        time.sleep(0.5)
    began = time.monotonic()
    outcome = job.survive_or_refuse("NCCL", "shares GPU memory", "did not finish")
    record(f"suspend, {activity} NCCL", seconds=f"{time.monotonic() - began:.1f}", outcome=repr(outcome))
    if activity == "busy":
        ranks[0].send("stop")
        assert ranks[0].receive()["rounds"] == ranks[1].receive()["rounds"] > 2
    for rank in ranks:
        rank.send("reduce")
    assert ranks[0].receive()["rounds"] == ranks[1].receive()["rounds"]


@pytest.mark.parametrize("kind", ["ipc", "vmm"])
def test_memory_shared_between_processes_is_refused(machine, kind):
    job = Job(machine)
    one, other = socket.socketpair()
    with one, other:
        ends = one.fileno(), other.fileno()
        exporter, importer = (job.start_lanes("linked", [end]) for end in ends)
    exporter.ask("export", kind, 64 * MIB, ends[0])
    importer.ask("receive", ends[1])
    importer.ask("import")
    outcome = job.survive_or_refuse("shares GPU memory")
    record(f"suspend, shared by {kind}", outcome=repr(outcome))
    assert outcome != "worked"
    exporter.ask("verify"), importer.ask("verify")
    importer.ask("drop")
    if kind == "ipc":
        importer.ask("import")  # which checks what the block holds


def make_memory_cgroup(name):
    """Makes a child of this process's cgroup, and returns the file of its limit. No other cgroup changes."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        own = Path("/sys/fs/cgroup", controllers, path.lstrip("/"))
        with contextlib.suppress(OSError):
            if controllers or "memory" in (own / "cgroup.subtree_control").read_text().split():
                (own / name).mkdir()
                return own / name / ("memory.limit_in_bytes" if controllers else "memory.max")
    pytest.skip("this process's cgroup cannot have a child with a memory limit")


@pytest.fixture
def cgroup_limit(machine):
    limit = make_memory_cgroup(f"gpuquota-test-{os.getpid()}")
    yield limit
    for workload in machine.workloads:
        workload.close(grace=5)
    settled((limit.parent / "cgroup.procs").read_text, lambda members: not members)
    limit.parent.rmdir()


def expect_to_run_on_without_host_memory(job, keeper, title, lift_the_limit):
    outcome = job.survive_or_refuse("host memory")
    record(title, outcome=repr(outcome))
    expect_intact(keeper)
    lift_the_limit()
    job.suspend()
    job.resume()
    expect_intact(keeper)


def test_too_little_host_memory_in_the_cgroup(machine, cgroup_limit):
    cgroup_limit.write_text(str(GIB))
    job = Job(machine)
    join = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(cgroup_limit.parent / "cgroup.procs")]
    keeper = job.start(join + python_workload("keepers.py", "driver"))
    keeper.ask("fill", 2 * GIB)
    expect_to_run_on_without_host_memory(job, keeper, "suspend, small cgroup",
                                         lambda: cgroup_limit.write_text(str(8 * GIB)))


def test_too_little_address_space(machine):
    job = Job(machine)
    keeper = job.start_keeper("driver", 2 * GIB)
    expect_intact(keeper)
    limits = resource.prlimit(keeper.pid, resource.RLIMIT_AS)
    lowered = process_bytes(keeper.pid, "VmSize") + GIB // 2
    resource.prlimit(keeper.pid, resource.RLIMIT_AS, (lowered, limits[1]))
    expect_to_run_on_without_host_memory(job, keeper, "suspend, small RLIMIT_AS",
                                         lambda: resource.prlimit(keeper.pid, resource.RLIMIT_AS, limits))


# The life of a held job

def exit_status(workload):
    """The status of `run`, once the workload has ended without being resumed."""
    try:
        return workload.process.wait(ANSWER_SECONDS / 3)
    except subprocess.TimeoutExpired:
        pytest.fail(f"it did not end: {workload.describe()}")


def held_pytorch(machine):
    job = Job(machine)
    keeper = job.start_keeper("torch", 64 * MIB)
    assert keeper.ask("multiply")["right"]
    job.suspend()
    return job, keeper


@pytest.mark.lengthy
def test_a_held_job_can_fork_and_can_be_killed(machine):
    job, keeper = held_pytorch(machine)
    assert keeper.ask("fork")["status"] == 5
    keeper.ask("fork-companion")
    assert job.expect_suspended()["wakes"] == 0
    job.resume()
    expect_intact(keeper)
    job.suspend()
    os.kill(keeper.pid, signal.SIGTERM)
    assert exit_status(keeper) in (-signal.SIGTERM, 128 + signal.SIGTERM)


@pytest.mark.lengthy
def test_a_held_python_exits_with_live_tensors(machine):
    _, keeper = held_pytorch(machine)
    keeper.send("exit", 7)
    assert exit_status(keeper) == 7


@pytest.mark.parametrize("ending", ["return", "SIGKILL"])
def test_a_held_program_with_a_static_runtime_ends(machine, ending):
    job = Job(machine)
    workload = job.start_lanes("runtime")
    job.suspend()
    if ending == "return":
        workload.send("return")
        assert exit_status(workload) == 0
    else:
        workload.send("verify")
        time.sleep(0.2)  # so that its threads wait at the gate
        os.kill(workload.pid, signal.SIGKILL)
        assert exit_status(workload) in (-signal.SIGKILL, 128 + signal.SIGKILL)


# The whole card

@pytest.mark.whole_card
@pytest.mark.parametrize("options", [[], ["--reserve", "4G"]], ids=["limit", "reservation"])
def test_the_card_is_given_back_and_then_the_host_copy(machine, options):
    def used():
        return machine.card.memory().used

    empty = used()
    job = Job(machine, *options)
    keeper = job.start_keeper("driver", 2 * GIB)
    child = keeper.ask("fork-companion")["child"]
    resident = process_bytes(keeper.pid, "VmRSS")
    job.suspend()
    suspended = poll(used, lambda now: now - empty <= LEFT_ON_THE_CARD, 5)
    on_the_host, asleep = job.quota.status()["suspended_bytes"], process_bytes(keeper.pid, "VmRSS")
    assert process_bytes(child, "VmRSS") > 0, "the child is alive"
    job.resume()
    expect_intact(keeper)
    growth = poll(lambda: process_bytes(keeper.pid, "VmRSS") - resident, lambda more: more < 128 * MIB, 5)
    on_the_host_awake = job.quota.status()["suspended_bytes"]
    assert keeper.finish() == 0
    gone = min(empty, poll(used, lambda now: now <= empty, 5))
    record("card while suspended", above_gone_mib=mib(suspended - gone), suspended_mib=mib(on_the_host),
           rss_growth_asleep_mib=mib(asleep - resident), rss_growth_awake_mib=mib(growth))
    assert suspended - gone <= LEFT_ON_THE_CARD
    assert on_the_host >= 2 * GIB and on_the_host_awake == 0
    assert growth < 128 * MIB


@contextlib.contextmanager
def resuming(job):
    """Yields a `gpuquota resume` in progress, and the file with its stderr."""
    log = job.machine.folder / "resume.log"
    with open(log, "w") as stderr:
        process = subprocess.Popen([CLI, "resume", job.quota.name], env=job.machine.environment,
                                   stderr=stderr)
    try:
        yield process, log
    finally:
        process.kill()
        process.wait()
        print("stderr of resume:", log.read_text())


def says_what_it_waits_for(text):
    return re.search(r"wait.*\d ?[MG]", text)


def fill_the_card(machine):
    neighbour = machine.start(python_workload("filler.py"))
    neighbour.ask("fill")
    return neighbour


@pytest.mark.whole_card
def test_a_resume_on_a_full_card_waits_for_the_neighbour(machine):
    job = Job(machine)
    keeper = job.start_keeper("driver", GIB)
    job.suspend()
    neighbour = fill_the_card(machine)
    with resuming(job) as (resume, log):
        time.sleep(1)
        said = poll(log.read_text, says_what_it_waits_for, 5)
        assert resume.poll() is None
        state = job.status()["state"]
        began = time.monotonic()
        neighbour.finish()
        assert resume.wait(ANSWER_SECONDS) == 0
    record("resume on a full card", seconds=f"{time.monotonic() - began:.2f}", state=state, said=repr(said))
    expect_intact(keeper)
    assert says_what_it_waits_for(said) and state != "running"


@pytest.mark.whole_card
def test_an_idle_job_woken_on_a_full_card_waits_for_the_neighbour(machine):
    job = Job(machine, "--idle-suspend", "0.2s")
    keeper = job.start_keeper("driver", GIB)
    job.expect_suspended()
    neighbour = fill_the_card(machine)
    keeper.send("check")
    time.sleep(1)
    said = poll(lambda: "\n".join(keeper.messages()), says_what_it_waits_for, 5)
    assert not keeper.has_answered(), keeper.receive()
    neighbour.finish()
    assert keeper.receive()["intact"]
    record("wake on a full card", said=repr(said))
    assert says_what_it_waits_for(said)


@pytest.mark.whole_card
def test_a_wake_with_only_just_enough_room(machine):
    """The room grows in small steps from too little, so the job wakes with the least that gpuquota accepts.
    If that were less than the restore needs, the job's state would be lost."""
    step, short, most_spare = 4 * MIB, 24 * MIB, 64 * MIB

    def free():
        return machine.card.memory().free

    neighbour = machine.start(python_workload("filler.py"))
    steps = (short + most_spare) // step
    neighbour.ask("borrow", steps, step)
    job = Job(machine)
    keeper = job.start_keeper("driver", GIB)
    expect_intact(keeper)
    awake = free()
    job.suspend()
    time.sleep(0.5)  # some frees end after their call
    needed = free() - awake
    room = neighbour.ask("leave", needed - short)["free"]
    with resuming(job) as (resume, _):
        for _ in range(steps):
            time.sleep(0.3)
            if free() < needed / 2:  # it is taking the room
                poll(lambda: resume.poll() is not None, timeout=3)
            if resume.poll() is not None:
                break
            neighbour.ask("give-one-back")
            room += step
        assert resume.wait(ANSWER_SECONDS / 6) == 0
    record("wake with just enough room", needed_mib=mib(needed), spare_mib=mib(room - needed),
           free_afterwards_mib=mib(free()))
    expect_intact(keeper)
