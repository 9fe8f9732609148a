"""A sweep of PyTorch jobs by two users, which together need five times the card."""

import importlib.util
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from harness import MIB
from harness.paths import CLI, LIBRARY
from harness.process import output, poll, run

JOBS = 40
USERS = 61001, 61002
SWEEP_SECONDS = 300
JOB = Path(__file__).parent / "workloads/sweep_job.py"


def sweep(machine, stage, job):
    """Queues the jobs behind one that has the card, lets them go, and checks their order and outcome."""
    for file in CLI, LIBRARY:
        shutil.copy(file, stage)
    (stage / "node").mkdir()
    stage.chmod(0o1777), (stage / "node").chmod(0o1777)
    shared = {**machine.environment, "GPUQUOTA_NODE_DIR": str(stage / "node")}

    def ask(verb):
        return json.loads(output(run(CLI, verb, "--json", env=shared)))[verb]

    def waiting():
        return [entry["name"] for entry in ask("queue")]

    [card] = [device for device in ask("devices") if device["uuid"] == machine.card.uuid]
    weights = [1, 2, 3, 4, 8] * (JOBS // 5)
    random.Random(1).shuffle(weights)
    sizes = [5 * card["size_bytes"] * weight // sum(weights) // MIB + 1 for weight in weights]
    gate = subprocess.Popen([CLI, "run", "--reserve", f"{card['free_bytes'] // MIB - 512}M", "--", "sh", "-c",
                             "echo; cat"], env=shared, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    jobs = {}
    try:
        assert gate.stdout.readline()
        for number, size in enumerate(sizes):
            user = USERS[number % 2]
            with open(stage / f"j{number}.log", "w") as log:
                jobs[f"j{number}"] = subprocess.Popen(
                    [stage / CLI.name, "run", "--name", f"j{number}", "--memory", f"{size}M", "--gpus", "1",
                     "--wait", "--", *job],
                    user=user, group=user, extra_groups=[], cwd=stage, stdout=log, stderr=log,
                    env={**shared, "GPUQUOTA_DIR": str(stage / str(user)), "HOME": str(stage)},
                    start_new_session=True)
        order = poll(waiting, lambda names: len(names) == JOBS or any(job.poll() for job in jobs.values()))
        assert sorted(order) == sorted(jobs), [log.read_text() for log in stage.glob("*.log")]
        gate.stdin.close()
        deadline, earlier = time.monotonic() + SWEEP_SECONDS, order
        while any(job.poll() is None for job in jobs.values()):
            assert time.monotonic() < deadline, earlier
            later = waiting()
            # One listing is not taken at one instant. But nobody may still wait after a later job has left.
            left = [place for place, name in enumerate(order) if name not in earlier]
            assert not left or not set(later) & set(order[:max(left)]), f"a job overtook: {earlier} {later}"
            earlier = later
            time.sleep(0.02)
    finally:
        gate.kill()
        gate.wait()
        gate.stdin.close(), gate.stdout.close()
        for process in jobs.values():
            process.kill()
            process.wait()
    logs = {name: (stage / f"{name}.log").read_text() for name in jobs}
    assert not {name: log for name, log in logs.items() if jobs[name].returncode or "out of memory" in log}


@pytest.mark.lengthy
@pytest.mark.whole_card
def test_forty_jobs_of_two_users_all_finish_in_order(machine):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    if os.geteuid() != 0:
        pytest.skip("needs root, to be two users")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        sweep(machine, Path(folder), [sys.executable, shutil.copy(JOB, folder)])
