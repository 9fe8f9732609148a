"""`explain`, and the short form that `run` prints: each cause, and no false alarm."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from harness import CONTEXT_BYTES, GIB, MIB, frameworks
from harness.ledger import ledger_path
from harness.machine import python
from harness.paths import CLI

RANKS = Path(__file__).parent / "programs" / "ranks.py"
CRASH = "cuda.start(); cuda.alloc(GIB); cuda.alloc(2 * GIB)"


def run(machine, code, *flags, name="q", env=None):
    return machine.cli("run", "--name", name, *flags, "--", *python(code), env=env)


def verdict(machine, *words):
    found = machine.json("explain", *words)
    return found["outcome"], found["cause"]


def said(machine, *words):
    return " ".join(machine.cli("explain", *words).stdout.split())


def train(machine, *words, limit=()):
    return machine.cli("run", "--name", "q", *limit, "--", "env", "-u", "RANK", sys.executable, RANKS, *words)


@pytest.mark.parametrize("limit", [(), ("--memory", "15G")], ids=["no limit", "limit"])
def test_eight_ranks_leave_stray_memory_on_gpu_0(new_machine, limit):
    machine = new_machine("--gpus", 8)
    crash = train(machine, 8, limit=limit)
    assert crash.returncode == 1
    assert "ranks 1, 2, 3, 4, 5, 6, 7 left 9.11 GiB of stray memory on GPU 0" in crash.stderr
    assert "set_device" in crash.stderr and "gpuquota explain q" in crash.stderr
    found = machine.json("explain")
    assert (found["cause"], found["failure"]["index"], found["failure"]["asked_bytes"]) == (
        "stray_ranks", 0, 6 * GIB)
    assert [holder["rank"] for holder in found["holders"] if holder["asked"]] == [0]
    assert [(holder["index"], holder["rank"], holder["context_bytes"], holder["data_bytes"])
            for holder in found["holders"] if holder["stray"]] == [
        (0, rank, CONTEXT_BYTES, 814 * MIB) for rank in range(1, 8)]
    assert "<- stray from GPU 7" in said(machine)


def test_the_same_job_fits_on_two_gpus_and_on_eight_once_fixed(new_machine):
    machine = new_machine("--gpus", 8)
    for words in [2], [8, "--fixed"]:
        result = train(machine, *words)
        assert (result.returncode, result.stderr) == (0, "")
        assert verdict(machine) == ("healthy", None)


@pytest.mark.parametrize("variable", ["LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"])
def test_stray_memory_in_a_live_job_is_a_note_until_it_causes_a_failure(machine, variable):
    first, second = (machine.job("2G", env={variable: str(rank)}) for rank in (0, 1))
    first("cuda.start(0)")
    second("cuda.start(0); cuda.start(1)")
    found = machine.json("explain", "q")
    assert found["outcome"] == "healthy" and "rank 1 left 518 MiB" in found["note"]
    first("cuda.code_of(cuda.alloc, 1400 * MIB)")
    assert verdict(machine, "q") == ("out_of_memory", "stray_ranks")
    first("cuda.code_of(cuda.alloc, 1900 * MIB)")  # it would not have fitted anyway
    assert verdict(machine, "q") == ("out_of_memory", "quota_full")


def test_a_full_quota_shows_who_held_what_at_that_moment(machine):
    other, asker = machine.job("4G"), machine.job("4G")
    other("cuda.start(); cuda.ipc_export(cuda.alloc(GIB)); cuda.alloc_managed(256 * MIB)")
    asker("cuda.start(); cuda.alloc(512 * MIB); cuda.code_of(cuda.alloc, 2 * GIB)")
    pids = other("os.getpid()"), asker("os.getpid()")
    other.finish()
    found = machine.json("explain", "q")
    assert (found["outcome"], found["cause"]) == ("out_of_memory", "quota_full")
    kinds = "context", "data", "shared", "managed"
    assert {holder["pid"]: [holder[f"{kind}_bytes"] for kind in kinds] for holder in found["holders"]} == {
        pids[0]: [CONTEXT_BYTES, 0, GIB, 256 * MIB], pids[1]: [CONTEXT_BYTES, 512 * MIB, 0, 0]}
    assert "at least 4928M (--memory of gpuquota set)" in found["fix"]
    assert f"PID {pids[1]} " in said(machine, "q") and "asked for 2 GiB on GPU 0" in said(machine, "q")


def test_the_card_is_full_because_of_others(machine):
    machine.worker()("cuda.start(); cuda.alloc(13 * GIB)")
    assert "because of others: processes outside this quota held 13.5 GiB" in run(
        machine, CRASH, "--memory", "8G").stderr
    assert verdict(machine) == ("out_of_memory", "card_full")


def test_a_job_alone_that_outgrows_the_card_blames_nobody(machine):
    run(machine, "cuda.start(); cuda.alloc(10 * GIB); cuda.alloc(10 * GIB)")
    assert verdict(machine) == ("out_of_memory", "card_too_small")


def test_the_drivers_own_limit(new_machine):
    machine = new_machine("--driver", "615", "--cgroup-limit", "2G")
    assert "cgroup" in run(machine, CRASH, "--memory", "8G").stderr
    assert verdict(machine) == ("out_of_memory", "driver_limit")


@pytest.mark.parametrize("size", ["100M", "500M"])
def test_a_quota_smaller_than_a_context(machine, size):
    assert "cause: the quota of" in run(machine, "cuda.start()", "--memory", size).stderr
    assert verdict(machine) == ("out_of_memory", "quota_below_context")


def test_contexts_of_many_workers_eat_the_quota(machine):
    workers = [machine.job("2G") for _ in range(4)]
    assert [worker("cuda.code_of(cuda.start)") for worker in workers] == [0, 0, 0, 2]
    assert verdict(machine, "q") == ("out_of_memory", "many_contexts")
    assert "contexts of 4 processes" in said(machine, "q")


def test_an_enclosing_quota_is_named_with_all_its_holders(machine):
    machine.job("3G", name="outer")("cuda.start(); cuda.alloc(GIB)")
    machine.cli("run", "--name", "outer", "--", CLI, "run", "--name", "q", "--memory", "8G", "--",
                *python(CRASH))
    found = machine.json("explain", "q")
    assert (found["failure"]["quota"], len(found["holders"])) == ("outer", 2)
    assert "enclosing quota" in found["fix"]


@pytest.mark.parametrize("code, status, outcome", [
    ("cuda.start(); cuda.alloc(GIB)", 0, "healthy"),
    ("cuda.start(); cuda.alloc(GIB); exit(3)", 3, "healthy"),
    ("cuda.start(); cuda.code_of(cuda.alloc, 8 * GIB); cuda.launch(cuda.function(), 1)", 0, "recovered"),
    ("cuda.start(); cuda.code_of(cuda.alloc, 8 * GIB); cuda.alloc(GIB); exit(3)", 3, "recovered"),
])
def test_no_false_alarm(machine, code, status, outcome):
    result = run(machine, code, "--memory", "2G")
    assert result.returncode == status and "cause:" not in result.stderr
    assert verdict(machine) == (outcome, None)
    assert "Cause:" not in said(machine) and "Fix:" not in said(machine)


def test_a_little_memory_on_the_way_out_is_no_recovery(machine):
    run(machine, "cuda.start(); cuda.code_of(cuda.alloc, 8 * GIB); cuda.alloc(2 * MIB); exit(1)",
        "--memory", "2G")
    assert verdict(machine) == ("out_of_memory", "quota_full")


@pytest.mark.parametrize("ranks", [1, 2])
def test_using_every_gpu_on_purpose_is_not_stray(machine, ranks):
    for rank in range(ranks):
        worker = machine.job("8G", env={"RANK": str(rank), "LOCAL_RANK": str(rank)})
        worker("for gpu in 0, 1: cuda.start(gpu); cuda.alloc((gpu + 1) * GIB)")
    assert machine.json("explain", "q")["note"] is None
    worker("cuda.start(0); cuda.code_of(cuda.alloc, 7 * GIB)")
    assert verdict(machine, "q") == ("out_of_memory", "quota_full")


def test_vllm_is_given_the_largest_fraction_that_fits(machine, tmp_path):
    server = frameworks.install(tmp_path) + """
load('vllm'); cuda.start(); free, total = cuda.memory_info()
assert free >= total * float(os.environ['FRACTION'])
cuda.alloc(2 * GIB); exit(7)"""
    result = run(machine, server, "--memory", "4G", env={"FRACTION": "0.88"})
    assert result.returncode == 1 and "--gpu-memory-utilization 0.87" in result.stderr
    assert verdict(machine) == ("out_of_memory", "free_fraction")
    result = run(machine, server, "--memory", "4G", env={"FRACTION": "0.87"})
    assert (result.returncode, result.stderr) == (7, "")


def test_an_unknown_program_gets_the_fraction_as_a_note_only(machine):
    assert run(machine, "cuda.start(); exit(1)", "--memory", "4G").stderr == ""
    found = machine.json("explain")
    assert (found["cause"], found["largest_fraction"]) == (None, 0.87) and "0.87" in found["note"]


def test_warn_mode_says_by_how_much(machine):
    assert run(machine, CRASH, "--memory", "2G", env={"GPUQUOTA_MODE": "warn"}).returncode == 0
    found = machine.json("explain")
    assert found["outcome"] == "over_limit"
    assert [(gpu["index"], gpu["by_bytes"]) for gpu in found["exceeded"]] == [(0, GIB + CONTEXT_BYTES)]
    assert "would have been exceeded by 1.51 GiB" in said(machine)


def test_without_a_name_it_takes_its_own_quota_or_the_most_relevant(machine):
    assert machine.cli("explain").returncode == 1
    run(machine, CRASH, "--memory", "2G", name="crashed")
    run(machine, "cuda.start()", name="fine")
    assert machine.json("explain")["quota"]["name"] == "crashed"
    assert "Quota own" in machine.cli("run", "--name", "own", "--", CLI, "explain").stdout
    run(machine, CRASH, "--memory", "4G", name="fixed")
    machine.cli("run", "--name", "idle", "--", "true")
    assert machine.json("explain")["quota"]["name"] == "fixed"


def test_an_operator_gives_a_path_or_a_directory(machine, tmp_path):
    run(machine, CRASH, "--memory", "2G")
    pod = tmp_path / "containers" / "pod_main"
    pod.mkdir(parents=True)
    empty = machine.cli("explain", pod)
    assert empty.returncode == 1 and "no ledger" in empty.stderr
    copy = shutil.copy(ledger_path(), pod / "usage")
    for path in copy, pod, pod.parent, os.path.relpath(pod):
        assert verdict(machine, path) == ("out_of_memory", "quota_full")
    os.truncate(copy, 1000)
    for path, cause in (copy, "cut short"), (pod / "absent", "No such file"):
        result = machine.cli("explain", path)
        assert result.returncode == 1 and cause in result.stderr


def test_names_and_commands_stay_text(machine):
    result = run(machine, "#\x1b[2J%s\n" + CRASH, "--memory", "2G", name="a\x1b[31m%n")
    text = machine.cli("explain").stdout
    assert "a?[31m%n" in text and "#?[2J%s" in text and "\x1b" not in text
    ours = "".join(line for line in result.stderr.splitlines() if line.startswith("gpuquota"))
    assert "a?[31m%n" in ours and "cause:" in ours and "\x1b" not in ours


@pytest.mark.parametrize("file, place", [
    ("gpuquota-user-7.ledger", "in /etc/gpuquota.conf"), ("gpuquota-system.ledger", "in /etc/gpuquota.conf"),
    ("5d1c.cache", "the pod's request"), ("container.ledger", "GPUQUOTA_MEMORY, a CDI preset")])
def test_the_fix_names_the_place_that_the_limit_came_from(machine, tmp_path, file, place):
    worker = machine.preloaded(LEDGER=tmp_path / file, MEMORY="1G")
    worker("cuda.start(); cuda.code_of(cuda.alloc, GIB)")
    worker.finish()
    fix = machine.json("explain", tmp_path / file)["fix"]
    assert place in fix and "gpuquota run" not in fix
