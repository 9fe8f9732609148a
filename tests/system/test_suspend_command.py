"""The verbs suspend and resume, and what the other verbs do with a suspended quota."""

import contextlib
import os
import re
import signal
import struct
import subprocess
import time
from pathlib import Path

import pytest
from harness import CONTEXT_BYTES, GIB, cuda
from harness.host import STAGED_CLI
from harness.ledger import ledger_path, set_field
from harness.machine import hold
from harness.paths import CLI
from harness.process import TIMEOUT, output, wait_until

INTACT = "cuda.read(held, 5) == b'state'"


@pytest.fixture
def card(new_machine):
    """A machine with one GPU of a little under 16 GiB."""
    return new_machine("--gpus", "1")


@pytest.fixture
def background(card):
    """Starts a subcommand, and kills it after the test."""
    with contextlib.ExitStack() as stack:
        def start(*words):
            process = stack.enter_context(subprocess.Popen(
                [*card.prefix, "--", CLI, *words], env=card.environment(), text=True,
                stdout=subprocess.PIPE, stderr=subprocess.PIPE))
            stack.callback(process.kill)
            return process
        yield start


def fill(worker, gibibytes=1):
    pid = hold(worker, gibibytes * 1024)
    worker("cuda.write(held, b'state')")
    return pid


def failure(machine, *words, **options):
    result = machine.cli(*words, **options)
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    return result.stderr


def outcome(process):
    out, errors = process.communicate(timeout=TIMEOUT)
    return process.returncode, out + errors


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "T")


def crowded_out(card, flags=()):
    """A suspended job of 10 GiB, and a process that has taken its room."""
    job, other = card.job(flags=flags), card.worker()
    fill(job, 10)
    output(card.cli("suspend", "q"))
    hold(other, 10240)
    return job, other


def test_suspend_empties_the_card_and_resume_brings_every_process_back(card):
    jobs = [card.job("4G"), card.job("4G")]
    pids = [fill(job) for job in jobs]
    before = card.quota()
    assert [before[key] for key in ("suspends", "last_suspend_seconds", "suspend_refusal")] == [0, None, None]
    assert re.fullmatch(r"Suspended q: 3.01 GiB moved to the host in [\d.]+ s.\n",
                        output(card.cli("suspend", "q")))
    assert card.used() == 0
    quota = card.quota()
    assert (quota["state"], quota["awaits_resume"], quota["waking"]) == ("suspended", True, False)
    assert quota["idle_seconds"] is not None
    [gpu] = quota["gpus"]
    assert (gpu["used_bytes"], gpu["suspended_bytes"]) == (0, 2 * (GIB + CONTEXT_BYTES))
    assert {row["pid"]: row["suspended_bytes"] for row in gpu["processes"]} == dict.fromkeys(
        pids, GIB + CONTEXT_BYTES)
    text = output(card.cli("status", pids[0]))
    assert "q (suspended)" in text and "until gpuquota resume" in text and "3.01 GiB on the host" in text
    assert "until gpuquota resume" in output(card.cli("explain", "q"))
    assert "already suspended" in output(card.cli("suspend", pids[1]))

    assert "Resumed q: 3.01 GiB moved back" in output(card.cli("resume", pids[0]))
    assert card.agreed() == 2 * (GIB + CONTEXT_BYTES) and all(job(INTACT) for job in jobs)
    quota = wait_until(lambda: (quota := card.quota())["wakes"] and quota)
    assert (quota["state"], quota["suspends"], quota["wakes"]) == ("running", 1, 1)
    assert quota["suspend_seconds"] == quota["last_suspend_seconds"] > 0
    assert quota["wake_seconds"] == quota["last_wake_seconds"] > 0
    assert re.search(r"moved to the host once, in .*; moved back once", output(card.cli("status")))
    again = card.cli("resume", "q")
    assert again.returncode == 0 and "q is not suspended" in again.stderr


@pytest.mark.parametrize("verb", ["suspend", "resume"])
def test_a_quota_that_is_unknown_ended_or_unstarted_is_refused(card, verb):
    assert card.cli(verb).returncode == 2
    assert "no quota named" in failure(card, verb, "q")
    output(card.cli("run", "--name", "q", "--", "true"))
    assert "has ended" in failure(card, verb, "q")
    hold(card.worker(), 10240)
    waiter = card.job("10G", flags=["--wait"])
    wait_until(waiter.stderr)
    assert "still waiting in the queue" in failure(card, verb, "q")


def test_a_process_that_cannot_be_suspended_is_named_and_the_job_runs_on(card):
    plain, managed = card.job(), card.job()
    fill(plain)
    pid = managed("cuda.start(); cuda.alloc_managed(GIB); os.getpid()")
    assert re.search(rf"cannot suspend q: process {pid} .*managed memory.*; it runs on\n",
                     failure(card, "suspend", "q"))
    assert plain(INTACT) and "managed memory" in card.quota()["suspend_refusal"]["reason"]
    assert re.search("could not be suspended .* ago: process", output(card.cli("status", "q")))


def test_a_process_that_is_no_cuda_program_is_found_beforehand(card):
    pid = card.job()("client = rm.Client(0); client.allocate(GIB); os.getpid()")
    assert f"process {pid} " in failure(card, "suspend", "q")
    assert not card.quota()["awaits_resume"]


def test_a_stopped_process_is_named_by_both_verbs(card):
    job = card.job()
    pid = fill(job)
    stop(pid)
    assert re.search(rf"process {pid} .* is stopped; it runs on", failure(card, "suspend", "q"))
    os.kill(pid, signal.SIGCONT)
    output(card.cli("suspend", "q"))
    stop(pid)
    assert "already suspended" in output(card.cli("suspend", "q"))
    assert re.search(rf"process {pid} .* is stopped; it wakes when", failure(card, "resume", "q"))
    os.kill(pid, signal.SIGCONT)
    assert job(INTACT)


@pytest.mark.parametrize("event, message", [("stop", "is stopped; it runs on"), ("kill", "q ended before"),
                                            ("resume", "q was resumed before")])
def test_suspend_says_what_has_overtaken_it(card, background, event, message):
    job = card.job(env={"GPUSIM_CHECKPOINT_MS": 3600_000})
    pid = fill(job)
    command = background("suspend", "q")
    wait_until(lambda: card.quota()["awaits_resume"])
    assert "being suspended" in output(card.cli("status", "q"))
    if event == "resume":
        background("resume", "q")
    else:
        os.kill(pid, signal.SIGSTOP if event == "stop" else signal.SIGKILL)
    status, text = outcome(command)
    assert status == 1 and message in text
    card.cli("kill", "q", "--signal", "KILL")


def test_a_wake_without_room_waits_in_the_queue_and_outlives_the_command(card, background):
    job, other = crowded_out(card)
    command = background("resume", "q")
    assert "q is waiting for 10.5 GiB on GPU 0 to wake; place 1 in the queue" in command.stderr.readline()
    [entry] = card.json("queue")["queue"]
    assert (entry["name"], entry["waking"]) == ("q", True)
    assert "on GPU 0 to wake" in output(card.cli("queue"))
    quota = card.quota()
    assert (quota["state"], quota["waking"]) == ("suspended", True)
    text = output(card.cli("status", "--all"))
    assert text.count("q (") == 1 and "waiting for room to wake" in text and "to wake; place 1" in text
    screen = output(card.cli("top"))
    assert "Waiting" not in screen and len(re.findall(r"^ +q .* wake .*on the host", screen, re.M)) == 1
    assert card.json("devices")["devices"][0]["waiting_jobs"] == 0
    command.send_signal(signal.SIGINT)
    assert outcome(command) == (-signal.SIGINT, "gpuquota: q wakes by itself as soon as there is room\n")
    other.finish()
    wait_until(lambda: card.quota()["state"] == "running")
    assert job(INTACT)


@pytest.mark.parametrize("verb, message", [("suspend", "q was suspended again"), ("kill", "q ended before")])
def test_resume_says_what_has_overtaken_it(card, background, verb, message):
    crowded_out(card)
    command = background("resume", "q")
    assert "is waiting" in command.stderr.readline()
    output(card.cli(verb, "q"))
    status, text = outcome(command)
    assert status == 1 and message in text
    wait_until(lambda: not card.json("queue")["queue"])


def test_the_command_takes_back_the_reservation_of_a_job_without_gpu_processes(card, background):
    card.job(flags=["--reserve", "10G"])("None")
    assert "nothing on a GPU" in output(card.cli("suspend", "q"))
    assert card.used() == 0 and card.quota()["state"] == "suspended"
    other = card.worker()
    hold(other, 10240)
    command = background("resume", "q")
    assert "waiting for 10 GiB on GPU 0 to wake" in command.stderr.readline()
    other.finish()
    assert outcome(command) == (0, "Resumed q.\n")
    assert card.used() == card.account()["reserved_bytes"] == 10 * GIB
    assert card.quota()["state"] == "running"


def test_a_waiting_resume_does_not_keep_an_ended_job_alive(card, background):
    job = card.job(flags=["--reserve", "10G"])
    job("None")
    output(card.cli("suspend", "q"))
    hold(card.worker(), 10240)
    command = background("resume", "q")
    assert "is waiting" in command.stderr.readline()
    job.finish()
    assert outcome(command) == (1, "gpuquota: q ended before it had woken\n")
    assert not card.json("queue")["queue"]


def test_nested_quotas_are_resumed_one_by_one(card):
    job = card.job(name="outer", inside=[CLI, "run", "--name", "inner", "--"])
    fill(job)
    output(card.cli("suspend", "outer"))
    assert "until the quota outer around it is resumed" in output(card.cli("status", "inner"))
    assert "with the quota outer around it" in failure(card, "resume", "inner")
    output(card.cli("suspend", "inner"))
    result = card.cli("resume", "outer")
    assert result.returncode == 0 and "the quota inner inside outer" in result.stderr and card.used() == 0
    output(card.cli("resume", "inner"))
    assert job(INTACT)


def test_resume_wakes_an_idle_job_and_suspend_holds_it(card):
    job = card.job(flags=["--idle-suspend", "0.1"])
    fill(job)
    wait_until(lambda: "until its next CUDA call" in output(card.cli("status", "q")))
    output(card.cli("set", "q", "--idle-suspend", "1h"))
    assert "moved back" in output(card.cli("resume", "q"))
    assert card.agreed() == GIB + CONTEXT_BYTES
    output(card.cli("set", "q", "--idle-suspend", "0.1"))
    wait_until(lambda: card.quota()["state"] == "suspended")
    assert "it stays so until it is resumed" in output(card.cli("suspend", "q"))
    assert card.quota()["awaits_resume"]


@pytest.mark.parametrize("suspended", ["outer", "inner"])
def test_kill_lets_a_handler_save_the_state_from_the_gpu(card, tmp_path, suspended):
    job = card.job(name="outer", inside=[CLI, "run", "--name", "inner", "--"])
    fill(job)
    job(f"""
        import signal
        def save(*_):
            with open({str(tmp_path / "saved")!r}, "wb") as file:
                file.write(cuda.read(held, 5))
            os._exit(0)
        signal.signal(signal.SIGTERM, save)
        None""")
    output(card.cli("suspend", suspended))
    output(card.cli("kill", "outer"))
    assert job.process.wait(TIMEOUT) == 0 and (tmp_path / "saved").read_text() == "state"


@pytest.mark.parametrize("start, change, reserved", [
    (["--reserve", "4G"], ["--reserve", "6G", "--memory", "6G"], 6 * GIB),
    (["--reserve", "4G"], ["--memory", "3G"], 3 * GIB),
    (["--reserve", "4G"], ["--reserve", "none"], 0),
    ([], ["--reserve", "5G"], 5 * GIB)])
def test_set_takes_no_memory_for_a_suspended_quota_until_it_wakes(card, start, change, reserved):
    job = card.job(flags=start)
    fill(job)
    output(card.cli("suspend", "q"))
    output(card.cli("set", "q", *change))
    assert card.used() == 0
    output(card.cli("resume", "q"))
    wait_until(lambda: card.account()["reserved_bytes"] == reserved)
    assert job(INTACT)


def test_set_reserves_a_new_gpu_on_waking_but_nothing_that_can_never_fit(machine):
    fill(machine.job())
    output(machine.cli("suspend", "q"))
    assert "can never fit" in failure(machine, "set", "q", "--reserve", "100G")
    assert "when it wakes" in machine.cli("set", "q", "--reserve", "1=2G").stderr
    assert machine.used(1) == 0
    output(machine.cli("resume", "q"))
    assert machine.used(1) == 2 * GIB


@pytest.mark.parametrize("flags", [["--reserve", "10G"], ["--gpus", "1", "--memory", "12G"], ["--gpus", "1"]])
def test_a_further_run_leaves_a_suspended_quota_as_it_is(card, flags):
    first = card.job(flags=flags)
    fill(first)
    output(card.cli("suspend", "q"))
    other = card.job("10G", name="other", flags=["--gpus", "1", "--wait"])
    other("None")
    second = card.job(flags=flags)
    second("None")
    other.finish()
    assert card.used() == 0 and card.quota()["state"] == "suspended"
    output(card.cli("resume", "q"))
    fill(second)
    assert first(INTACT)


def test_explain_offers_to_suspend_an_idle_neighbour_and_then_leaves_it_alone(card):
    hold(card.job(name="notebook"), 10240)
    assert card.job()("cuda.start(); cuda.code_of(cuda.alloc, 10 * GIB)") == cuda.OUT_OF_MEMORY

    def advice():
        long_ago = struct.pack("q", time.time_ns() - 7200 * 10**9)
        for field in "joined_at", "active_at":
            set_field(ledger_path("notebook"), f"slots[0].{field}", long_ago)
        return " ".join(output(card.cli("explain", "q")).split())

    wait_until(lambda: re.search("has been idle for .* gpuquota suspend notebook", advice()))
    output(card.cli("suspend", "notebook"))
    wait_until(lambda: "has been suspended since" in advice())
    assert "gpuquota kill" not in advice()


def test_root_suspends_all_of_a_users_quotas_and_a_colleague_sees_it(host):
    host.write("/etc/gpuquota.conf", "memory = 100%\n[users]\nmemory = 8G\n")
    host.preload()
    jobs = [host.worker(STAGED_CLI, "run", "--name", "train", "--", user="alice"), host.worker(user="alice"),
            host.worker(user="bob")]
    for job in jobs:
        fill(job)
    assert "only alice and root" in failure(host, "suspend", "--user", "alice", user="bob")
    assert "only root" in failure(host, "suspend", "/dev/shm/gpuquota-system.ledger", user="bob")
    text = output(host.cli("suspend", "--user", "alice"))
    assert re.findall(r"Suspended (\w+)", text) == ["train", "alice"]
    states = [host.quota(name)["state"] for name in ("train", "alice", "bob")]
    assert states == ["suspended", "suspended", "running"]

    def seen():
        [train] = [each for each in host.json("top", user="bob")["other_quotas"] if each["name"] == "train"]
        return train["state"], [gpu["suspended_bytes"] for gpu in train["gpus"]]

    wait_until(lambda: seen() == ("suspended", [GIB + CONTEXT_BYTES]))
    assert re.search(r"train .* susp .*1.51 GiB on the host", output(host.cli("top", user="bob")))
    assert "train (alice's, suspended)" in output(host.cli("status", "train", user="bob"))
    assert output(host.cli("resume", "--user", "alice", user="alice")).count("Resumed") == 2
    assert all(job(INTACT) for job in jobs)
    assert "carol has no quota" in failure(host, "resume", "--user", "carol")


def test_root_suspends_the_whole_machine(host):
    host.write("/etc/gpuquota.conf", "memory = 100%\n[users]\nmemory = 8G\n")
    host.preload()
    job = host.worker(user="alice")
    fill(job)
    assert "1.51 GiB moved" in output(host.cli("suspend", "/dev/shm/gpuquota-system.ledger"))
    assert "around it" in failure(host, "resume", "alice", user="alice")
    assert "1.51 GiB moved" in output(host.cli("resume", "/dev/shm/gpuquota-system.ledger"))
    assert job(INTACT)
