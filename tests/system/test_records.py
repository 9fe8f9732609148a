"""What the node directory shows of jobs, `kill`, `set --reserve`, and records that are damaged or forged."""

import contextlib
import fcntl
import os
import random
import re
import signal
import socket
import time

import pytest
from harness import CONTEXT_BYTES, GIB, MIB, rm
from harness.host import STAGED_CLI, STAGED_LIBRARY
from harness.machine import hold, preloading
from harness.monitoring import steady
from harness.node import RUNNING, encode_record, node_dir, publish, record_path
from harness.paths import CLI
from harness.process import TIMEOUT, output, poll, wait_until

ONE = ("--gpus", "1")


def reserving(machine, size="6G", memory="8G", name="q"):
    job = machine.job(memory, name=name, flags=(*ONE, "--reserve", size), env={"CUDA_VISIBLE_DEVICES": "0"})
    job("None")
    return job


def waiting(machine, name="w"):
    job = machine.job("15G", name=name, flags=(*ONE, "--wait"), env={"CUDA_VISIBLE_DEVICES": "0"})
    wait_until(job.stderr)
    return job


def figures(entry):
    return entry["reserved_bytes"], entry["held_bytes"]


def test_every_command_shows_reserved_and_held_memory_and_who_waits(machine):
    began = time.time()
    job = reserving(machine)
    hold(job, 1024)
    waiting(machine)
    expected = 6 * GIB, 5 * GIB - CONTEXT_BYTES
    assert poll(lambda: figures(machine.account()), expected.__eq__) == expected
    quota, waiter, top = machine.quota(), machine.quota("w"), machine.json("top")
    assert quota["state"] == "running" and began <= quota["started_at"] <= time.time()
    assert (waiter["state"], waiter["started_at"]) == ("waiting", None)
    assert figures(top["gpus"][0]) == figures(machine.json("devices")["devices"][0]) == expected
    assert [gpu["waiting_jobs"] for gpu in top["gpus"]] == [1, 0] and top["other_quotas"] == []
    assert [entry["name"] for entry in top["queue"]] == ["w"]
    for verb in "status", "explain":
        assert "6 GiB reserved, 4.49 GiB of it held" in output(machine.cli(verb, "q"))
        assert "for 15 GiB on GPU 0; place 1 in the queue" in output(machine.cli(verb, "w"))
    screen = output(machine.cli("top"))
    assert re.search(r"^  q .* 1.51 GiB +8 GiB 4.49 GiB ", screen, re.M)
    assert re.search(r"^  w .* 15 GiB on GPU 0 .* wait ", screen, re.M)
    samples = {metric["name"]: metric["samples"] for metric in machine.json("metrics")["metrics"]}
    assert tuple(samples[f"gpuquota_card_memory_{name}_bytes"][0]["value"]
                 for name in ("reserved", "held")) == expected
    assert samples["gpuquota_queue_jobs"][0]["value"] == 1
    assert expected[1] in [sample["value"] for sample in samples["gpuquota_memory_held_bytes"]
                           if sample["labels"]["ledger"] == quota["ledger"]]
    output(machine.cli("kill", "w"))
    job.finish()
    assert machine.quota()["state"] == "ended" and figures(machine.account()) == (0, 0)


def test_an_ordinary_user_sees_colleagues_quotas(host):
    job = host.worker(STAGED_CLI, "run", "--name", "train", "--memory", "8G", "--reserve", "6G", *ONE, "--",
                      user="alice")
    plain = host.worker(*preloading(STAGED_LIBRARY), user="carol", env={"GPUQUOTA_MEMORY": "3G"})
    pid = hold(job, 1024)
    hold(plain, 1024)
    outsider = hold(host.worker(user="alice"), 1)

    def others():
        return {(quota["user"], quota["name"]): [(gpu["limit_bytes"], gpu["used_bytes"], *figures(gpu))
                                                 for gpu in quota["gpus"]]
                for quota in host.json("top", user="bob")["other_quotas"]}

    expected = {("alice", "train"): [(8 * GIB, GIB + CONTEXT_BYTES, 6 * GIB, 5 * GIB - CONTEXT_BYTES)],
                ("carol", "default"): [(3 * GIB, None, 0, None)]}
    assert poll(others, expected.__eq__) == expected
    card = host.json("top", user="bob")["gpus"][0]
    assert card["reserved_bytes"] == 6 * GIB
    assert [process["pid"] for process in card["unmetered"]] == [outsider]
    row = rf"^  train +{pid} alice .* 1.51 GiB +8 GiB 4.49 GiB .* \w+s +\w+s (run|idle) "
    assert re.search(row, output(host.cli("top", user="bob")), re.M)
    for name in "train", pid:
        refusal = host.cli("kill", name, user="bob")
        assert refusal.returncode == 1 and "alice's" in refusal.stderr
    assert host.json("top")["other_quotas"] == []
    output(host.cli("kill", pid))
    plain.finish()
    assert poll(others, lambda quotas: not quotas) == {}


# kill

def test_kill_ends_every_process_of_the_quota_and_no_other(machine):
    job, bystander = reserving(machine), reserving(machine, name="other")
    job("import subprocess")
    inner = f"{CLI} run --name inner -- sh -c 'echo $$; exec sleep 1000'"
    pids = [job(f"int(subprocess.Popen({script!r}, shell=True, stdout=-1).stdout.readline())")
            for script in ["env -i setsid sleep 1000 & echo $!", inner]]
    os.kill(pids[0], signal.SIGSTOP)
    output(machine.cli("kill", "q"))
    assert job.process.wait(TIMEOUT) == -signal.SIGTERM
    wait_until(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in pids))
    wait_until(lambda: machine.used() == 6 * GIB and not machine.quota()["active"])
    assert bystander("1") == 1
    assert "has ended" in machine.cli("kill", "q").stderr


def test_kill_sends_the_given_signal_once(machine):
    job = reserving(machine)
    job("import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [40]); None")
    output(machine.cli("kill", "q", "--signal", "40"))
    assert job("signal.sigwait([40]), signal.sigtimedwait([40], 0.2)") == (40, None)
    assert machine.cli("kill", "q", "--signal", "NOPE").returncode == machine.cli("kill").returncode == 2
    output(machine.cli("kill", "--signal", "sigkill", "q"))
    assert job.process.wait(TIMEOUT) == -signal.SIGKILL


@pytest.mark.parametrize("name", ["SEGV", "sigpipe", "PWR"])
def test_kill_knows_the_standard_signals(machine, name):
    number = signal.Signals["SIG" + name.upper().removeprefix("SIG")]
    job = machine.job("1G")
    job(f"import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [{number}]); None")
    output(machine.cli("kill", "q", "--signal", name))
    assert job("[int(number) for number in signal.sigpending()]") == [number]


def test_kill_takes_a_stopped_waiter_out_and_ends_a_quota_without_run(machine):
    reserving(machine)
    waiter, plain = waiting(machine), machine.preloaded(MEMORY="2G")
    pid = hold(plain, 1)
    waiter.process.send_signal(signal.SIGSTOP)
    output(machine.cli("kill", waiter.process.pid))
    output(machine.cli("kill", pid))
    assert waiter.process.wait(TIMEOUT) == plain.process.wait(TIMEOUT) == -signal.SIGTERM
    assert machine.json("queue") == {"queue": []}


def test_a_pid_names_its_innermost_quota(machine):
    job = machine.job("4G", name="outer", inside=[CLI, "run", "--name", "inner", "--"])
    assert machine.quota(job("os.getpid()"))["name"] == "inner"
    assert machine.quota(job.process.pid)["name"] == "outer"
    assert "is in no quota" in machine.cli("status", os.getpid()).stderr
    assert "nor such a process" in machine.cli("status", 99999999).stderr


# set

def test_set_starts_changes_and_ends_a_reservation(machine):
    job = machine.job("8G")
    job("None")
    assert "name one, as in --reserve 0=4G" in machine.cli("set", "q", "--reserve", "4G").stderr
    for flags, used in [("--reserve 1=4G", 4), ("--reserve 6G", 6), ("--memory 5G", 5), ("--reserve none", 0),
                        ("--reserve 1=9G --memory none", 9)]:
        output(machine.cli("set", "q", *flags.split()))
        assert (machine.used(0), machine.used(1)) == (0, used * GIB), flags
    job.finish()
    assert machine.used(1) == 0


@pytest.mark.parametrize("reserve, memory, sizes", [("4G", "2G", [2, 2]), ("4G", "1=2G", [4, 2]),
                                                    ("0=1G,1=4G", "2G", [1, 2])])
def test_a_lower_limit_lowers_the_reservation_for_good(machine, reserve, memory, sizes):
    machine.job("8G", flags=("--reserve", reserve))("None")
    assert re.search(r"reserve.*[ =]2 GiB", output(machine.cli("set", "q", "--memory", memory)))
    output(machine.cli("run", "--name", "q", "--", "true"))
    output(machine.cli("set", "q", "--memory", "8G"))
    output(machine.cli("run", "--name", "q", "--", "true"))
    assert [machine.used(gpu) for gpu in (0, 1)] == [size * GIB for size in sizes]


def test_a_second_run_joins_once_a_reservation_on_one_gpu_has_been_taken_off(machine):
    machine.job("8G", flags=("--reserve", "1=4G"))("None")
    output(machine.cli("set", "q", "--reserve", "none"))
    output(machine.cli("run", "--name", "q", "--", "true"))
    assert machine.used(1) == 0


def test_a_second_run_shares_a_reservation_that_set_has_started(machine):
    hold(machine.job("8G"), 100)
    output(machine.cli("set", "q", "--reserve", "2G"))
    waiting(machine)
    result = machine.cli("run", "--name", "q", "--", "true")
    assert (result.returncode, result.stderr) == (0, "")
    assert (machine.used(0), machine.used(1)) == (2 * GIB, 0)


def test_set_changes_all_or_nothing(machine):
    job = machine.job("8G", flags=("--reserve", "2G"))
    job("None")
    hold(machine.worker(), 10240, gpu=1)
    before = steady(machine.quota())
    for flags, cause in [("--reserve 7G --memory 7G", "on GPU 1: only"),
                         ("--reserve 9G", "give --memory too")]:
        result = machine.cli("set", "q", *flags.split())
        assert result.returncode == 1 and cause in result.stderr
        assert steady(machine.quota()) == before and machine.used(0) == 2 * GIB


def test_set_fails_if_the_keeper_cannot_take_the_reservation_over(machine):
    job = machine.job("8G")
    keeper = job("os.getppid()")
    os.kill(keeper, signal.SIGSTOP)
    result = machine.cli("set", "q", "--reserve", "0=4G")
    os.kill(keeper, signal.SIGCONT)
    assert result.returncode == 1 and "is it stopped?" in result.stderr and machine.used() == 0


# Other people's files

def everything_works(machine):
    for verb in "top", "metrics", "devices", "status", "queue":
        assert "\033" not in output(machine.cli(verb))
    output(machine.cli("run", "--memory", "1G", *ONE, "--wait", "--", "true"))


def test_damaged_and_special_files_are_passed_over(machine):
    good = encode_record(1, state=RUNNING, extra=bytes(64))
    os.mkfifo(record_path(2))
    record_path(3).symlink_to("/dev/zero")
    record_path(4).mkdir()
    with contextlib.ExitStack() as stack:
        with contextlib.chdir(node_dir()):
            stack.enter_context(socket.socket(socket.AF_UNIX)).bind(record_path(5).name)
        damaged = [b"", good, encode_record(12)[:-1], encode_record(13, version=2),
                   encode_record(14).replace(b"forged", b"farged"), os.urandom(4096), encode_record(16)]
        files = [stack.enter_context(publish(10 + number, data)) for number, data in enumerate(damaged)]
        files[-1].truncate(1 << 40)
        stack.enter_context(publish(1, good))
        publish(20, encode_record(20)).close()
        everything_works(machine)
        top = machine.json("top")
        assert top["queue"] == [] and [quota["name"] for quota in top["other_quotas"]] == ["forged"]
        assert not record_path(20).exists()


def test_a_forged_reservation_crashes_and_hangs_no_neighbour(machine):
    job = reserving(machine, "1G")
    job("c = rm.Client(); c.allocate(2 * MIB)")
    [real] = node_dir().glob("*.held")
    good, choose = real.read_bytes(), random.Random(1)
    forged = real.with_name(record_path(1).stem + "".join(real.suffixes))
    neighbour = machine.job("8G", name="neighbour")
    neighbour("c = rm.Client()")
    head = 256
    with forged.open("wb", buffering=0) as file:
        fcntl.lockf(file, fcntl.LOCK_EX, 1)
        # With another quota's key and the largest size, it is believed up to the card's size.
        file.write(good[:16] + b"\xff" * 8 + bytes(56) + good[80:88] + b"\xff" * 8 + bytes(len(good) - 96))
        wait_until(lambda: neighbour("rm.status_of(lambda: c.free(c.allocate(2 * MIB)[0]))") == rm.NO_MEMORY)
        for size in [0, 8, head, len(good) - 1, 1 << 40] + [len(good)] * 5:
            body = choose.choice([b"\xff" * len(good), choose.randbytes(len(good))])
            os.pwrite(file.fileno(), good[:8] + body[8:], 0)
            file.truncate(size)
            output(machine.cli("devices"))
            assert neighbour("rm.status_of(c.allocate, 2 * MIB)") in (0, rm.NO_MEMORY)
            assert job("rm.status_of(c.allocate, 2 * MIB)") == 0
    everything_works(machine)


@pytest.mark.parametrize("heartbeat", [None, (1 << 63) - 1, -1 << 63])
def test_a_forged_waiter_delays_others_only_while_it_has_a_heartbeat(machine, heartbeat):
    uuids = [device["uuid"] for device in machine.json("devices")["devices"]]
    with publish(1, encode_record(1, b"\033]0;x\a" * 12, uuids=uuids, reserved=(1 << 64) - 1, pid=1,
                                  heartbeat=heartbeat)):
        everything_works(machine)
        [entry] = machine.json("queue")["queue"]
        assert entry["stopped"] and entry["pid"] is None


def test_a_flooded_directory_hides_no_job(machine):
    for number in range(20000):
        (node_dir() / f"other-{number}").touch()
    reserving(machine)
    waiting(machine)
    assert [entry["name"] for entry in machine.json("queue")["queue"]] == ["w"]


def test_a_job_without_the_node_directory_still_gets_its_memory(machine):
    job = machine.job("4G", flags=ONE, env={"GPUQUOTA_NODE_DIR": "/proc/nowhere"})
    hold(job, 100)
    assert poll(machine.used, (4 * GIB).__eq__) == 4 * GIB and machine.count() == 100 * MIB + CONTEXT_BYTES
    assert len(job.stderr()) == 1 and "other jobs cannot see this one" in job.stderr()[0]


def test_without_run_a_reservation_is_cut_to_the_cap_with_a_warning(host):
    host.write("/etc/gpuquota.conf", "max_reserve = 2G\n")
    job = host.worker(*preloading(STAGED_LIBRARY), user="alice", env={"GPUQUOTA_RESERVE": "6G"})
    hold(job, 1)
    assert host.json("devices", user="bob")["devices"][0]["reserved_bytes"] == 2 * GIB
    assert "reserves only 2 GiB on GPU 0" in job.stderr()[0]
