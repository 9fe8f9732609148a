"""Priority through the real command, library and hooks, on the simulated GPU.

These tests check what the driver is told. The timing of turns is tested on a virtual clock in
tests/unit/test_turns.c, and latencies are measured by bench/priority.py.
"""

import json
import os
import signal

import pytest
from harness import MS
from harness.host import STAGED_LIBRARY
from harness.machine import preloading
from harness.paths import CLI, LIBRARY
from harness.process import wait_until

SHORT, DEFAULT, LONG = 16, 2000, 20_000
SET_TIME_SLICE, DISABLE_CHANNELS = 0xA06C0103, 0x2080110B
LAUNCH = "cuda.launch(kernel, 2 * MS); cuda.synchronize()"
ENDLESS = "cuda.launch(kernel, 3_600_000 * MS)"


def prepare(job, gpu=0):
    job.pid = job(f"cuda.start({gpu}); kernel = cuda.function(); os.getpid()")
    return job


def start(machine, priority=None, name=None, gpu=0, **options):
    flags = ["--priority", priority] if priority else []
    return prepare(machine.job(name=name or priority, flags=flags, **options), gpu)


def context(machine, job, gpu=0):
    [found] = [row for row in machine.gpu(gpu)["contexts"] if row["pid"] == job.pid]
    return found


def slice_after_launch(machine, job, gpu=0):
    """A process looks at its priority and its neighbours at most every 50 ms."""
    job(f"time.sleep(0.07); {LAUNCH}")
    return context(machine, job, gpu)["slice_us"]


def wait_for_slice(machine, job, microseconds):
    wait_until(lambda: slice_after_launch(machine, job) == microseconds)


def gpu_time(machine, job):
    return sum(row["gpu_time_ns"] for row in machine.gpu()["processes"] if row["pid"] == job.pid)


def wait_for_progress(machine, job):
    before = gpu_time(machine, job)
    wait_until(lambda: gpu_time(machine, job) > before)


def start_taking_turns(machine, *names, **options):
    jobs = [start(machine, "low", name, **options) for name in names]
    for job in jobs:
        job(ENDLESS)
    wait_until(lambda: all(context(machine, job)["times_disabled"] >= 2 for job in jobs))
    return jobs


@pytest.mark.parametrize("priority, microseconds", [("low", SHORT), ("normal", DEFAULT), ("High", LONG)])
def test_a_priority_sets_the_slice_and_is_shown(machine, priority, microseconds):
    job = start(machine, priority, "q")
    assert slice_after_launch(machine, job) == microseconds
    word = priority.lower()
    assert machine.quota()["priority"] == word
    assert f"priority {word}" in machine.cli("status", "q").stdout
    assert (f"({word} priority)" in machine.cli("top").stdout) == (word != "normal")
    [line] = [line for line in machine.cli("metrics").stdout.splitlines()
              if line.startswith("gpuquota_priority{") and os.environ["GPUQUOTA_DIR"] in line]
    assert int(line.split()[-1]) == ["low", "normal", "high"].index(word) - 1
    assert job.finish() == 0 and job.stderr() == []


def test_a_bad_priority_is_refused_with_the_choices(machine):
    result = machine.cli("run", "--priority", "urgent", "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (125, "")
    assert '--priority "urgent"' in result.stderr and "low, normal, high" in result.stderr


@pytest.mark.parametrize("priority", [None, "high"])
def test_a_job_that_need_not_yield_has_no_thread_for_turns(machine, priority):
    job = start(machine, priority, "q")
    slice_after_launch(machine, job)
    assert job("len(os.listdir('/proc/self/task'))") == 2, "the program's, and the one that would suspend it"
    assert machine.account()["gpu_seconds"] == 0


def test_set_changes_a_running_job(machine):
    job = start(machine, name="q")
    for priority, microseconds in ("low", SHORT), ("high", LONG), ("none", DEFAULT):
        assert machine.cli("set", "q", "--priority", priority).returncode == 0
        wait_for_slice(machine, job, microseconds)
    assert machine.quota()["priority"] == "normal"


def test_every_context_gets_the_slice(machine):
    job = start(machine, "low")
    job(f"{LAUNCH}; cuda.reset(); cuda.start(); cuda.create_context(); kernel = cuda.function(); {LAUNCH}")
    wait_until(lambda: [row["slice_us"] for row in machine.gpu()["contexts"]] == [SHORT, SHORT])
    assert job.finish() == 0 and job.stderr() == []


def test_a_second_run_cannot_join_with_another_priority(machine):
    start(machine, "low", "q")
    result = machine.cli("run", "--name", "q", "--priority", "high", "--", "true")
    assert result.returncode == 125 and "different priority" in result.stderr


@pytest.mark.parametrize("outer, inner, microseconds, warns", [
    ("low", "high", SHORT, True), ("normal", "high", DEFAULT, True), ("high", "low", SHORT, False),
    ("high", None, LONG, False), ("none", "high", LONG, False)])
def test_a_priority_is_at_most_the_enclosing_one(machine, outer, inner, microseconds, warns):
    job = start(machine, inner, "q", before=[CLI, "run", "--name", "outer", "--priority", outer, "--"])
    assert slice_after_launch(machine, job) == microseconds
    assert [f"keeps the priority at {outer}" in line for line in job.stderr()] == [True] * warns
    result = machine.cli("set", "q", "--priority", inner or "none")
    assert (result.returncode, f"keeps the priority at {outer}" in result.stderr) == (0, warns)


def test_the_variable_alone_keeps_a_server_and_a_trainer_apart(machine):
    trainer, server = (prepare(machine.preloaded(PRIORITY=priority)) for priority in ("low", "high"))
    assert [slice_after_launch(machine, job) for job in (trainer, server)] == [SHORT, LONG]
    assert machine.quota("default-high")["priority"] == "high"
    assert trainer.stderr() == server.stderr() == []


@pytest.mark.parametrize("number, microseconds", [(0, LONG), (1, DEFAULT), (2, SHORT)])
def test_hamis_variable_is_a_priority(machine, tmp_path, number, microseconds):
    job = prepare(machine.worker(env={
        "LD_PRELOAD": LIBRARY, "CUDA_DEVICE_MEMORY_SHARED_CACHE": tmp_path / "a.cache",
        "CUDA_DEVICE_MEMORY_LIMIT": "2g", "CUDA_TASK_PRIORITY": number}))
    assert slice_after_launch(machine, job) == microseconds


def test_the_config_file_gives_each_user_a_highest_priority(host):
    host.write("/etc/gpuquota.conf", "priority = normal\n[user bob]\npriority = high\n"
                                     "[user carol]\npriority = low\n")
    for user, asked, got in (("alice", "high", "normal"), ("bob", "high", "high"), ("bob", None, "normal"),
                             ("carol", None, "low")):
        name, flags = f"q-{asked}", ["--priority", asked] if asked else []
        job = host.worker("/stage/gpuquota", "run", "--name", name, *flags, "--", user=user)
        job("cuda.start()")
        assert host.quota(name, user)["priority"] == got
        assert ["the highest that" in line for line in job.stderr()] == [True] * (user == "alice")
    result = host.cli("set", "q-high", "--priority", "high", user="alice")
    assert result.returncode == 1 and "allows this user is normal" in result.stderr


@pytest.mark.parametrize("user, number, microseconds", [("alice", 0, DEFAULT), ("alice", 2, SHORT),
                                                        ("bob", 0, LONG)])
def test_the_highest_priority_holds_for_hamis_variable(host, user, number, microseconds):
    host.write("/etc/gpuquota.conf", "priority = normal\n[user bob]\npriority = high\n")
    job = prepare(host.worker(*preloading(STAGED_LIBRARY), user=user, env={
        "CUDA_DEVICE_MEMORY_SHARED_CACHE": "/tmp/a.cache", "CUDA_DEVICE_MEMORY_LIMIT": "2g",
        "CUDA_TASK_PRIORITY": str(number)}))
    job(f"time.sleep(0.07); {LAUNCH}")
    state = json.loads(host.check("/stage/gpuquota-sim --dir /stage/machine --state"))
    [found] = state["gpus"][0]["contexts"]
    assert found["slice_us"] == microseconds
    assert ["the highest that" in line for line in job.stderr()] == [True] * (microseconds == DEFAULT)


def test_a_normal_job_yields_only_while_a_high_one_is_on_its_gpu(machine):
    normal, elsewhere = start(machine, "normal"), start(machine, name="elsewhere", gpu=1)
    high = start(machine, "high")
    assert slice_after_launch(machine, normal) == DEFAULT
    wait_until(lambda: high(LAUNCH) or slice_after_launch(machine, normal) == SHORT)
    assert slice_after_launch(machine, elsewhere, 1) == DEFAULT
    machine.kill(high)
    wait_until(lambda: context(machine, normal)["slice_us"] == DEFAULT)


def test_jobs_need_no_common_node_directory(machine, tmp_path):
    normal = start(machine, "normal", env={"GPUQUOTA_NODE_DIR": tmp_path / "missing"})
    high = start(machine, "high")
    wait_until(lambda: high(LAUNCH) or slice_after_launch(machine, normal) == SHORT)


def test_the_slices_divide_a_busy_gpu(machine):
    """In the simulated scheduler's own time, which no machine's speed changes."""
    low, outsider = start(machine, "low"), prepare(machine.worker())
    for job in low, outsider:
        job(ENDLESS)
    wait_until(lambda: gpu_time(machine, outsider) > 100 * MS)
    first = machine.gpu()
    wait_until(lambda: machine.gpu()["gpu_time_ns"] > first["gpu_time_ns"] + 200 * MS)
    gained = {row["pid"]: row["gpu_time_ns"] for row in machine.gpu()["processes"]}
    for row in first["processes"]:
        gained[row["pid"]] -= row["gpu_time_ns"]
    assert gained[low.pid] / gained[outsider.pid] == pytest.approx(SHORT / DEFAULT, rel=0.05)


def test_a_share_takes_a_longer_slice_beside_a_neighbour(machine):
    job = prepare(machine.job(flags=["--compute", "60"]))
    assert slice_after_launch(machine, job) == DEFAULT
    prepare(machine.worker())(ENDLESS)
    wait_until(lambda: job(f"for _ in range(5): cuda.launch(kernel, 20 * MS); {LAUNCH}") or
               context(machine, job)["slice_us"] == 12_000)


def test_a_low_job_alone_is_never_disabled(machine):
    job = start(machine, "low")
    job("for _ in range(10): cuda.launch(kernel, 20 * MS); cuda.synchronize()")
    assert context(machine, job)["times_disabled"] == 0
    assert machine.account("low")["gpu_seconds"] == 0  # it is timed only in part, which would mislead


def test_a_job_that_launches_without_a_pause_takes_turns_once_another_comes(machine):
    first = start(machine, "low", "first")
    first.send("while True: cuda.launch(kernel, 50_000)")
    wait_until(lambda: gpu_time(machine, first) > 200 * MS)
    start(machine, "low", "second")(ENDLESS)
    wait_until(lambda: context(machine, first)["times_disabled"] >= 2)
    os.kill(first.pid, signal.SIGKILL)


@pytest.mark.parametrize("names", [("a", "b", "c"), ("q", "q")])
def test_low_contexts_take_turns(machine, names):
    for job in start_taking_turns(machine, *names):
        wait_for_progress(machine, job)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_stopped_job_loses_its_turn(machine, number):
    victim, survivor = start_taking_turns(machine, "a", "b")
    os.kill(victim.pid, number)
    try:
        for _ in range(3):
            wait_for_progress(machine, survivor)
    finally:
        if number == signal.SIGSTOP:
            os.kill(victim.pid, signal.SIGCONT)
            wait_for_progress(machine, victim)


def test_a_job_that_is_no_longer_low_is_enabled(machine):
    job, _ = start_taking_turns(machine, "a", "b")
    machine.cli("set", "a", "--priority", "normal")
    wait_until(lambda: (row := context(machine, job))["slice_us"] == DEFAULT and not row["disabled"])


@pytest.mark.parametrize("ending", ["cuda.reset()", "exit"])
def test_channels_are_enabled_before_they_are_freed(machine, ending):
    """The other jobs are killed only after the check."""
    for job in start_taking_turns(machine, "a", "b", "c", "d")[:2]:
        wait_until(lambda: context(machine, job)["disabled"])
        job.finish() if ending == "exit" else job(ending)
    assert machine.gpu()["freed_while_disabled"] == 0


def test_a_forked_child_leaves_its_parents_turns_alone(machine):
    job, other = start_taking_turns(machine, "a", "b")
    job("import sys; os.waitpid(os.fork() or sys.exit(), 0)")
    before = context(machine, other)["times_disabled"]
    wait_until(lambda: context(machine, other)["times_disabled"] > before + 1)
    wait_for_progress(machine, job)


def assert_is_paced_with_one_warning(machine, job, name, keep_up=lambda: None):
    def is_paced():
        keep_up()
        job("for _ in range(3): cuda.launch(kernel, 10 * MS); cuda.synchronize()")
        return machine.account(name)["wait_seconds"] > 0
    wait_until(is_paced)
    assert ["paced to 10%" in line for line in job.stderr()] == [True]


def test_without_time_slices_a_job_is_paced_beside_a_high_one(new_machine):
    machine = new_machine("--refuse-control", SET_TIME_SLICE)
    low, high = start(machine, "low"), start(machine, "high")
    low("for _ in range(10): cuda.launch(kernel, 20 * MS); cuda.synchronize()")
    assert machine.account("low")["wait_seconds"] == 0
    assert_is_paced_with_one_warning(machine, low, "low", lambda: high(LAUNCH))
    assert ["only makes other jobs" in line for line in high.stderr()] == [True]


def test_without_turns_a_job_is_paced_beside_another(new_machine):
    machine = new_machine("--refuse-control", DISABLE_CHANNELS)
    job, others = start(machine, "low", "a"), []

    def keep_another_taking_turns():
        """One that is refused first takes no more turns, and the job would then never have to wait."""
        if not others or (others[-1].stderr() and not job.stderr()):
            others.append(start(machine, "low", f"b{len(others)}"))
            others[-1](ENDLESS)
    assert_is_paced_with_one_warning(machine, job, "a", keep_another_taking_turns)
    assert context(machine, job)["slice_us"] == DEFAULT
