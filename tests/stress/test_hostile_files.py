"""explain and status on files that a tenant wrote, and one user against another's named quota.
tests/system/test_search.py does the same to top and metrics."""

import json
import os
import random

import pytest
from harness import CONTEXT_BYTES, MIB
from harness.host import SIMULATED, TOTAL
from harness.ledger import copy_ledger, ledger_path, scramble, set_field, shrinking
from harness.machine import hold
from harness.stress import IS_FULL, SEED


@pytest.fixture
def honest(machine):
    """The quota q, with a refusal on record."""
    job = machine.job("2G")
    hold(job, 100)
    job("cuda.code_of(cuda.alloc, 4 * GIB)")
    return ledger_path()


def is_read(machine, path):
    """Each command must give valid output or one line. Returns whether they could read it."""
    outcomes = set()
    for words in ["status"], ["explain"], ["status", "--json"], ["explain", "--json"]:
        done = machine.cli(*words, path)
        assert done.returncode in (0, 1) and "\x1b" not in done.stdout + done.stderr, done.stderr
        assert len(done.stderr.splitlines()) == done.returncode
        if done.returncode == 0 and "--json" in words:
            json.loads(done.stdout)
        outcomes.add(done.returncode == 0)
    return all(outcomes)


def assert_the_intact_one_is_reported_correctly(machine):
    [quota] = [quota for quota in machine.json("status")["quotas"] if quota["ledger"] == str(ledger_path())]
    assert quota["gpus"][0]["used_bytes"] == CONTEXT_BYTES + 100 * MIB
    assert machine.cli("explain").returncode == 0
    assert machine.json("explain", "q")["quota"]["gpus"][0]["used_bytes"] == CONTEXT_BYTES + 100 * MIB


def test_files_that_are_no_ledgers(machine, honest):
    os.mkfifo(ledger_path("fifo"))
    ledger_path("link").symlink_to(honest)
    ledger_path("zero").symlink_to("/dev/zero")
    ledger_path("folder").mkdir()
    ledger_path("huge").touch()
    os.truncate(ledger_path("huge"), 1 << 40)
    os.truncate(copy_ledger(honest, ledger_path("short")), 20000)
    for name in "fifo", "link", "zero", "folder", "huge", "short":
        assert not is_read(machine, ledger_path(name))
    assert_the_intact_one_is_reported_correctly(machine)


@pytest.mark.parametrize("parent", ["liar", "fifo", "missing"])
def test_a_parent_that_leads_nowhere(machine, honest, parent):
    os.mkfifo(ledger_path("fifo"))
    set_field(copy_ledger(honest, ledger_path("liar")), "header.parent", bytes(ledger_path(parent)))
    assert is_read(machine, ledger_path("liar"))


def test_wild_counts(machine, honest):
    dice = random.Random(SEED)
    readable = 0
    for _ in range(400 if IS_FULL else 40):
        ledger = copy_ledger(honest, ledger_path("wild"))
        scramble(ledger, dice, 6)
        readable += is_read(machine, ledger)
    assert readable
    assert_the_intact_one_is_reported_correctly(machine)


def test_a_file_that_shrinks_under_the_reader(machine, honest):
    ledger = copy_ledger(honest, ledger_path("shrinking"))
    with shrinking(ledger):
        for _ in range(15):
            is_read(machine, ledger)
        assert_the_intact_one_is_reported_correctly(machine)


def run(memory):
    return ["/stage/gpuquota", "run", "--name", "job", "--memory", memory, "--"]


def test_another_user_can_neither_read_nor_change_nor_join_a_named_quota(host):
    alice = host.worker(*run("2G"), user="alice")
    ledger = alice("cuda.start(); os.environ['GPUQUOTA_LEDGER']")
    folder = os.path.dirname(ledger)
    for attempt in (f"/stage/gpuquota status {ledger}", f"/stage/gpuquota explain {ledger}",
                    f"/stage/gpuquota set {ledger} --memory 1G", "/stage/gpuquota set job --memory 1G",
                    f"rm -f {ledger}", f"touch {folder}/next.ledger",
                    f"GPUQUOTA_DIR={folder} {' '.join(run('2G'))} true"):
        done = host.shell(f"{SIMULATED} env {attempt}", "bob")
        assert done.returncode != 0 and not done.stdout, attempt
    assert host.total(f"{SIMULATED} {' '.join(run('3G'))}", "bob") == 3072
    assert alice("cuda.memory_info()") == (2048 * MIB - CONTEXT_BYTES, 2048 * MIB)


@pytest.mark.parametrize("squat, settings, cause", [
    ("mkdir -m 777 /dev/shm/gpuquota-61001", {}, "not a directory of this user's alone"),
    ("ln -s /tmp /dev/shm/gpuquota-61001", {}, "not a directory of this user's alone"),
    (f"{SIMULATED} {' '.join(run('8G'))} chmod 666 /tmp/job.ledger", {"GPUQUOTA_DIR": "/tmp"},
     "another user")])
def test_what_another_user_put_there_first_is_never_used(host, squat, settings, cause):
    host.check(squat, "bob", settings)
    done = host.shell(f"{SIMULATED} {' '.join(run('2G'))} {TOTAL}", "alice", settings)
    assert done.returncode == 125 and cause in done.stderr
    assert host.total(f"{SIMULATED} {' '.join(run('2G'))}", "alice", {"GPUQUOTA_DIR": "/home/alice"}) == 2048
