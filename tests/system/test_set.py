"""`set` changes a running quota."""

import json

import pytest
from harness import CONTEXT_BYTES, GIB, cuda
from harness.machine import python
from harness.paths import CLI


def test_raising_the_limit_admits_more_and_the_total_follows(machine):
    job = machine.job("2G")
    assert job("cuda.start(); cuda.code_of(cuda.alloc, 3 * GIB)") == cuda.OUT_OF_MEMORY
    assert machine.json("set", "q", "--memory", "6G")["gpus"][0]["limit_bytes"] == 6 * GIB
    assert job("cuda.alloc(3 * GIB); cuda.memory_info()") == (3 * GIB - CONTEXT_BYTES, 6 * GIB)
    assert job("cuda.total_memory()") == 6 * GIB


def test_shrinking_takes_nothing_away_and_refuses_new_requests(machine):
    job = machine.job("4G")
    job("cuda.start(); block = cuda.alloc(2 * GIB)")
    result = machine.cli("set", "q", "--memory", "1G")
    assert result.returncode == 0 and "nothing is taken away" in result.stderr
    assert machine.agreed() == 2 * GIB + CONTEXT_BYTES
    assert job("cuda.memory_info(), cuda.code_of(cuda.alloc, 2 * MIB)") == ((0, GIB), cuda.OUT_OF_MEMORY)
    assert job("cuda.free(block); cuda.code_of(cuda.alloc, 2 * MIB)") == 0


def test_only_what_is_given_changes(machine):
    job = machine.job("4G")
    job("cuda.start()")
    machine.json("set", "q", "--memory", "1=1G", "--compute", "30")
    quota = machine.json("set", "q", "--compute-policy", "burst")
    assert (quota["compute_percent"], quota["compute_policy"]) == (30, "burst")
    assert job("cuda.memory_info()[1], cuda.start(1) and cuda.memory_info()[1]") == (4 * GIB, GIB)


def test_a_nested_quota_cannot_lift_the_outer_one(machine):
    job = machine.job("2G", name="outer", inside=[CLI, "run", "--name", "inner", "--memory", "1G", "--"])
    job("import subprocess; cuda.start()")

    def set_from_inside(*words):
        return job(f"done = subprocess.run({[str(CLI), 'set', *words]}, capture_output=True, text=True)\n"
                   "done.returncode, done.stderr")

    status, text = set_from_inside("outer", "--memory", "8G")
    assert status == 1 and "encloses" in text
    status, text = set_from_inside("--memory", "8G")
    assert status == 0 and "still limits GPU 0 to 2 GiB" in text
    assert job("cuda.memory_info()[1], cuda.code_of(cuda.alloc, 2 * GIB)") == (2 * GIB, cuda.OUT_OF_MEMORY)


def test_a_benchmark_gets_the_exact_peak_of_each_phase(machine):
    result = machine.cli("run", "--", *python(f"""
import json, subprocess
def gpuquota(*words):
    return subprocess.run([{str(CLI)!r}, *words], check=True, stdout=subprocess.PIPE).stdout
cuda.start()
for size in 3 * GIB, GIB:
    assert gpuquota('set', '--reset-peak') == b''
    cuda.free(cuda.alloc(size))
    gpu = json.loads(gpuquota('status', '--json'))['quotas'][0]['gpus'][0]
    print([gpu['peak_bytes'], *(process['peak_bytes'] for process in gpu['processes'])])"""))
    assert [json.loads(line) for line in result.stdout.splitlines()] == [
        [size + CONTEXT_BYTES] * 2 for size in (3 * GIB, GIB)], result.stderr


def test_a_reset_peak_leaves_out_the_dead(machine):
    machine.job()("cuda.start()")
    doomed = machine.job()
    doomed("cuda.start(); cuda.alloc(GIB)")
    machine.kill(doomed)
    assert machine.json("set", "q", "--reset-peak")["gpus"][0]["peak_bytes"] == CONTEXT_BYTES


@pytest.mark.parametrize("words, status, cause", [
    (["q"], 2, "nothing to change"),
    (["q", "--memory", "lots"], 2, "lots"),
    (["q", "--compute", "0"], 2, "--compute"),
    (["q", "r", "--reset-peak"], 2, "one word too many"),
    (["--memory", "1G"], 1, "in no quota"),
    (["absent", "--memory", "1G"], 1, "absent"),
    (["q", "--memory", "1G"], 1, "has ended"),
])
def test_mistakes_are_named(machine, words, status, cause):
    machine.cli("run", "--name", "q", "--", "true")
    result = machine.cli("set", *words)
    assert (result.returncode, result.stdout) == (status, "") and cause in result.stderr


def test_a_ledger_may_be_named_by_a_relative_path(machine, tmp_path):
    worker = machine.preloaded(LEDGER=tmp_path / "job.ledger", MEMORY="1G")
    worker("cuda.start()")
    assert machine.cli("set", "job.ledger", "--memory", "2G", cwd=tmp_path).returncode == 0
    assert worker("cuda.total_memory()") == 2 * GIB
    assert "used of 2 GiB" in machine.cli("status", "./job.ledger", cwd=tmp_path).stdout


def test_a_ledger_left_by_an_earlier_job_says_that_it_keeps_its_limit(machine, tmp_path):
    for memory, warnings in ("4G", 0), ("4G", 0), ("2G", 1):
        worker = machine.preloaded(LEDGER=tmp_path / "job.ledger", MEMORY=memory)
        assert worker("cuda.start(); cuda.total_memory()") == 4 * GIB
        worker.finish()
        assert ["keeps its limit of 4 GiB" in line for line in worker.stderr()] == [True] * warnings


def test_an_inner_quota_cannot_lengthen_the_idle_time(machine):
    job = machine.job(name="outer", flags=["--idle-suspend", "1h"], inside=[CLI, "run", "--name", "q", "--"])
    job("None")
    assert machine.quota()["idle_suspend_seconds"] is None
    assert machine.json("set", "q", "--idle-suspend", "10min")["idle_suspend_seconds"] == 600
    assert machine.json("set", "q", "--memory", "1G")["idle_suspend_seconds"] == 600
    result = machine.cli("set", "q", "--idle-suspend", "5400.25")
    assert "idle suspend 1h30m0.25s" in result.stdout and "idle for 1h" in result.stderr
    assert machine.json("set", "q", "--idle-suspend", "none")["idle_suspend_seconds"] is None
