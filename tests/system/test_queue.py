"""Placement and the queue: --gpus, --wait, and the order across users."""

import os
import pty
import select
import signal
import subprocess
from pathlib import Path

import pytest
from harness import GIB, MIB, cuda
from harness.host import STAGED_CLI
from harness.machine import NEW_PID_NAMESPACE, hold
from harness.node import node_dir
from harness.paths import CLI
from harness.process import TIMEOUT, output, poll, wait_until

VISIBLE = "os.environ.get('CUDA_VISIBLE_DEVICES')"
ONE = ("--gpus", "1")
WAIT = (*ONE, "--wait")


@pytest.fixture
def card(new_machine):
    """A machine with one GPU of a little under 16 GiB."""
    return new_machine("--gpus", "1")


def queued(machine):
    return [entry["name"] for entry in machine.json("queue")["queue"]]


def start(machine, name, *memory, flags=ONE, **options):
    job = machine.job(*memory, name=name, flags=flags, **options)
    job("None")
    return job


def enqueue(machine, name, *memory, flags=WAIT, **options):
    """Returns once the job has said that it waits. It answers with its GPUs when it starts."""
    job = machine.job(*memory, name=name, flags=flags, **options)
    job.send(VISIBLE)
    wait_until(lambda: any("is waiting for" in line for line in job.stderr()), f"{name} to wait")
    return job


def attempt(machine, *flags, env=None):
    script = "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER"
    return machine.cli("run", *flags, "--", "sh", "-c", script, env=env)


# Placement

def test_jobs_spread_out_and_then_take_the_tightest_fit(new_machine):
    machine = new_machine("--gpus", "3")
    jobs = [start(machine, name, size) for name, size in [("a", "4G"), ("b", "10G"), ("c", "13G")]]
    assert [job(VISIBLE) for job in jobs] == ["0", "1", "2"]
    assert start(machine, "d", "5G")(VISIBLE) == "1"
    assert start(machine, "e", "2G")(VISIBLE) == "2"
    assert start(machine, "f", "512M")(VISIBLE) == "0"
    assert [machine.used(gpu) for gpu in range(3)] == [4 * GIB + 512 * MIB, 15 * GIB, 15 * GIB]


def test_a_program_outside_gpuquota_counts_as_a_job(machine):
    hold(machine.worker(), 100)
    assert output(attempt(machine, "--memory", "1G", *ONE)) == "1 PCI_BUS_ID\n"


def test_only_visible_gpus_are_picked(new_machine):
    machine = new_machine("--gpus", "4")
    uuid = machine.json("devices")["devices"][2]["uuid"]
    for visible, count, picked in [("3,1", 2, "1,3"), (uuid[:12], 1, "2"), ("2,-1,0", 1, "2")]:
        result = attempt(machine, "--memory", "1G", "--gpus", count, env={"CUDA_VISIBLE_DEVICES": visible})
        assert output(result).split()[0] == picked


def test_several_gpus_are_taken_all_or_none(machine):
    start(machine, "a", "10G")
    pair = enqueue(machine, "pair", "8G", flags=("--gpus", "2", "--wait"))
    assert (machine.used(0), machine.used(1)) == (10 * GIB, 0)
    output(machine.cli("kill", "a"))
    assert pair.receive() == "0,1"
    assert (machine.used(0), machine.used(1)) == (8 * GIB, 8 * GIB)


def test_without_a_size_a_job_gets_an_unused_card_to_itself(machine):
    outsider = machine.worker()
    hold(outsider, 1)
    assert start(machine, "whole")(VISIBLE) == "1"
    assert output(attempt(machine, "--memory", "1G", *ONE)).split()[0] == "0"
    second = enqueue(machine, "second")
    outsider.finish()
    assert second.receive() == "0"
    assert "whole has it to itself" in attempt(machine, "--memory", "1G", *ONE).stderr


def test_jobs_that_arrive_together_get_different_unused_cards(new_machine):
    machine = new_machine("--gpus", "8")
    jobs = [machine.job(name=f"j{number}", flags=ONE) for number in range(8)]
    assert sorted(job(VISIBLE) for job in jobs) == list("01234567")


def test_the_other_gpus_are_closed_with_a_reason(machine):
    job = start(machine, "q", "4G")
    job("os.environ['CUDA_VISIBLE_DEVICES'] = '0,1'")
    assert job("cuda.code_of(cuda.start, 1)") == cuda.OUT_OF_MEMORY
    assert "GPU 1 is closed to the quota q: run --gpus gave it other GPUs" in job.stderr()[0]
    assert machine.json("explain", "q")["cause"] == "gpu_closed"
    hold(job, 3000)
    assert (machine.used(0), machine.used(1)) == (4 * GIB, 0)


def test_mig_instances_are_placed_like_cards(new_machine):
    machine = new_machine("--gpus", "1", "--mig", "0=8G,4G")
    large, small = [device["mig_uuid"] for device in machine.json("devices")["devices"][1:]]
    first = start(machine, "a", "3G")
    assert first(VISIBLE) == small
    assert start(machine, "b", "6G")(VISIBLE) == large
    third = enqueue(machine, "c", "3G")
    first.finish()
    assert third.receive() == small
    hold(third, 2000)


def test_reserve_alone_holds_on_every_visible_gpu_and_says_so(machine):
    job = start(machine, "q", flags=("--reserve", "3G"))
    assert job.stderr() == ["gpuquota: note: this takes 3 GiB on each of 2 GPUs; --gpus 1 would pick one"]
    assert job(VISIBLE) is None and machine.account()["limit_bytes"] == 3 * GIB
    other = start(machine, "r", flags=("--reserve", "2G"), env={"CUDA_VISIBLE_DEVICES": "1"})
    assert other.stderr() == [] and (machine.used(0), machine.used(1)) == (3 * GIB, 5 * GIB)


def test_reserve_overrides_what_gpus_would_reserve(card):
    start(card, "part", "8G", flags=(*ONE, "--reserve", "2G"))
    start(card, "nothing", "8G", flags=(*ONE, "--reserve", "none"))
    assert card.used() == 2 * GIB and card.account("part")["limit_bytes"] == 8 * GIB


def test_a_second_run_of_a_name_shares_its_gpu_and_reservation(machine):
    start(machine, "other", "10G")
    first = start(machine, "q", "10G")
    enqueue(machine, "waiter", "10G")
    assert start(machine, "q", "10G")(VISIBLE) == start(machine, "q", flags=())(VISIBLE) == "1"
    first.finish()
    assert machine.used(1) == 10 * GIB and queued(machine) == ["waiter"]


# Refusals

def test_no_room_is_125_with_who_holds_what(card):
    start(card, "train", "10G")
    pid = hold(card.worker(), 2048)
    result = attempt(card, "--memory", "8G", *ONE)
    assert (result.returncode, result.stdout) == (125, "")
    assert "no room for 8 GiB on GPU 0 now; add --wait" in result.stderr
    assert "'s train has reserved 10 GiB" in result.stderr and f"process {pid} " in result.stderr
    assert [quota["name"] for quota in card.json("status")["quotas"]] == ["train"]


@pytest.mark.parametrize("flags, cause", [
    ("--memory 17G --wait --gpus 1", "17 GiB can never fit: GPU 0 has 15.8 GiB"),
    ("--gpus 3 --wait", "--gpus 3 can never be met: 2 GPUs are visible"),
    ("--memory 4G --reserve 5G", "the reservation of 5 GiB is more than the memory limit of 4 GiB"),
    ("--memory 4G --reserve 50% --gpus 1", "is more than the memory limit of 4 GiB on GPU 0"),
    ("--reserve 7=1G", "there is no GPU 7"),
    ("--gpus 0", "how many GPUs"), ("--gpus 0,1", "CUDA_VISIBLE_DEVICES says among which"),
    ("--wait-timeout 5x", '"x" is not a unit'), ("--wait-timeout=-1", "negative")])
def test_what_can_never_start_fails_at_once(machine, flags, cause):
    result = attempt(machine, *flags.split())
    assert (result.returncode, result.stdout) == (125, "") and cause in result.stderr
    assert not list(node_dir().iterdir())


@pytest.mark.parametrize("options, refusals, cause", [
    (["--unified"], 0, "GPU 0 has no memory of its own, so none can be reserved"),
    ([], 1000000, "nobody uses GPU 0, but the driver refuses")])
def test_memory_that_the_driver_will_never_give_is_not_waited_for(new_machine, options, refusals, cause):
    machine = new_machine("--gpus", "1", *options)
    machine.fail_next(refusals)
    for flags in ONE, WAIT:
        result = attempt(machine, "--memory", "4G", *flags)
        assert result.returncode == 125 and cause in result.stderr
    output(attempt(machine, "--memory", "4G", "--reserve", "none", *WAIT))


def test_a_size_for_one_gpu_restricts_the_choice(machine):
    result = attempt(machine, "--memory", "1=4G", *ONE)
    assert (result.stdout, result.stderr) == ("1 PCI_BUS_ID\n", "")


def test_a_timeout_is_124(card):
    start(card, "train", "10G")
    result = attempt(card, "--memory", "8G", "--wait-timeout", "0.2s")
    assert (result.returncode, result.stdout) == (124, "")
    assert "gave up waiting for 8 GiB on GPU 0 after 0.2s\n" in result.stderr
    assert "train has reserved" in result.stderr


@pytest.mark.parametrize("endless", ["0", "none", "infinity"])
def test_a_timeout_can_be_taken_off(card, endless):
    holder = start(card, "train", "10G")
    job = enqueue(card, "q", "8G", flags=(*ONE, "--wait-timeout", "0.001", "--wait-timeout", endless))
    holder.finish()
    assert job.receive() == "0"


def test_a_percentage_inside_a_limit_is_shown_in_bytes_before_the_job_uses_its_gpu(card):
    start(card, "q", "50%", before=[CLI, "run", "--memory", "6G", "--"])
    assert card.account()["limit_bytes"] == card.account()["reserved_bytes"] == 3 * GIB


# Order

def test_a_small_job_does_not_overtake_on_the_same_card(card):
    holder = start(card, "holder", "10G")
    large, small = enqueue(card, "large", "15G"), enqueue(card, "small", "2G")
    assert small.stderr() == ["gpuquota: small is waiting for 2 GiB on GPU 0; place 2 in the queue"]
    assert "2 earlier jobs wait for it" in attempt(card, "--memory", "1G", *ONE).stderr
    holder.finish()
    large.receive()
    assert queued(card) == ["small"]
    large.finish()
    assert small.receive() == "0" and len(small.stderr()) == 1


def test_a_later_job_starts_first_on_a_gpu_that_nobody_waits_for(machine):
    start(machine, "holder", "10G")
    enqueue(machine, "first", "10G", env={"CUDA_VISIBLE_DEVICES": "0"})
    assert start(machine, "second", "10G", flags=WAIT)(VISIBLE) == "1"
    assert queued(machine) == ["first"]


def test_memory_that_an_outside_program_frees_is_noticed(card):
    outsider = card.worker()
    hold(outsider, 10240)
    job = enqueue(card, "q", "10G")
    outsider("cuda.free(held)")
    assert job.receive() == "0"


def test_a_smaller_reservation_lets_the_next_job_in(card):
    start(card, "holder", "10G")
    job = enqueue(card, "q", "10G")
    output(card.cli("set", "holder", "--reserve", "4G"))
    assert job.receive() == "0"


@pytest.mark.parametrize("before", [(), pytest.param(NEW_PID_NAMESPACE, marks=pytest.mark.needs_namespaces)])
def test_a_killed_waiter_leaves_and_a_stopped_one_keeps_its_place(card, before):
    holder = start(card, "holder", "10G")
    killed, stopped = (enqueue(card, name, "10G", before=before) for name in ("killed", "stopped"))
    third, fourth = enqueue(card, "third", "10G"), enqueue(card, "fourth", "10G")
    os.killpg(killed.process.pid, signal.SIGKILL)
    os.killpg(stopped.process.pid, signal.SIGSTOP)
    holder.finish()
    third.receive()
    assert [(entry["name"], entry["stopped"]) for entry in card.json("queue")["queue"]] == [
        ("stopped", True), ("fourth", False)]
    os.killpg(stopped.process.pid, signal.SIGCONT)
    wait_until(lambda: not card.json("queue")["queue"][0]["stopped"])
    third.finish()
    stopped.receive()
    assert queued(card) == ["fourth"] and not fourth.has_answered()


def test_the_reservation_outlives_a_killed_keeper(card):
    holder = start(card, "holder", "10G")
    job = enqueue(card, "q", "10G")
    os.kill(holder("os.getppid()"), signal.SIGKILL)
    hold(holder, 9000)
    assert queued(card) == ["q"] and card.used() == 10 * GIB
    holder.finish()
    assert job.receive() == "0"


def test_jobs_inside_a_reservation_do_not_queue_behind_those_that_wait_for_it(card):
    outer = start(card, "outer", "14G")
    enqueue(card, "outside", "10G")
    inner = f"subprocess.run([{str(CLI)!r}, 'run', '--memory', '%s', '--gpus', '1', '--wait', '--', 'true'])"
    outer("import subprocess")
    assert outer(inner % "12G" + ".returncode") == 0
    assert outer(inner % "15G" + ".returncode") == 125
    assert "the quota outer around this one has a limit of 14 GiB" in outer.stderr()[-1]
    assert queued(card) == ["outside"]


# While it waits

@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_waiter_leaves_nothing_behind(card, number):
    start(card, "holder", "10G")
    folders = node_dir(), Path(os.environ["GPUQUOTA_DIR"])
    before = [set(folder.iterdir()) for folder in folders]
    job = enqueue(card, "q", "10G")
    os.killpg(job.process.pid, number)
    assert job.process.wait(TIMEOUT) == -number
    assert [set(folder.iterdir()) for folder in folders] == before
    with pytest.raises(ProcessLookupError):
        os.killpg(job.process.pid, 0)


def test_a_terminal_gets_one_line_that_is_kept_current_and_then_erased(card):
    holder = start(card, "holder", "10G")
    first = enqueue(card, "first", "10G")
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", *card.prefix, "--", CLI, "run", "--memory", "10G", "--wait", "--",
               "echo", "go"]
    seen = b""

    def read_until(text):
        nonlocal seen
        while text not in seen:
            assert select.select([ours], [], [], TIMEOUT)[0], seen
            seen += os.read(ours, 4096)

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs,
                          env=card.environment({"TERM": "xterm"})) as process:
        try:
            read_until(b"\rgpuquota: waiting for 10 GiB on GPU 0; place 2 in the queue (")
            first.kill()
            read_until(b"place 1 in the queue")
            holder.finish()
            read_until(b"go\r\n")
        finally:
            process.kill()
    os.close(ours), os.close(theirs)
    assert seen.split(b"go\r\n")[0].endswith(b"\r\033[K") and b"\n" not in seen.split(b"go\r\n")[0]


def test_deleted_records_come_back(card):
    holder = start(card, "holder")
    job = enqueue(card, "q", "10G")
    for file in node_dir().iterdir():
        file.unlink()
    assert poll(lambda: len(list(node_dir().glob("*.record"))), lambda count: count == 2) == 2
    holder.finish()
    assert job.receive() == "0"


def test_a_waiter_whose_ledger_was_deleted_says_so_and_does_not_start(card):
    holder = start(card, "holder", "10G")
    job = enqueue(card, "q", "10G")
    Path(card.quota()["ledger"]).unlink()
    holder.finish()
    assert job.process.wait(TIMEOUT) == 125 and "was deleted while the job waited" in job.stderr()[-1]
    assert card.used() == 0


def test_a_mistyped_command_gets_a_warning_before_the_wait(card):
    start(card, "holder", "10G")
    result = card.cli("run", "--memory", "10G", "--wait-timeout", "0.1", "--", "pyhton")
    assert result.returncode == 124 and "there is no executable pyhton now" in result.stderr.splitlines()[0]


# Several users

def on_host(host, user, name, memory, *flags):
    job = host.worker(STAGED_CLI, "run", "--name", name, "--memory", memory, *WAIT, *flags, "--", user=user,
                      env={"CUDA_VISIBLE_DEVICES": "0"})
    job.send("os.getpid()")
    wait_until(lambda: job.has_answered() or job.stderr())
    return job


def test_the_order_holds_across_users(host):
    users = ["alice", "bob", "alice", "bob"]
    jobs = [on_host(host, user, f"j{number}", "10G") for number, user in enumerate(users)]
    for number, job in enumerate(jobs):
        job.receive()
        waiting = host.json("queue", user="carol")["queue"]
        assert [(entry["name"], entry["user"]) for entry in waiting] == [
            (f"j{later}", users[later]) for later in range(number + 1, 4)]
        assert all(entry["gpus"] == 1 and entry["reserved_bytes"] == 10 * GIB and entry["pid"] and
                   entry["waiting_seconds"] > 0 for entry in waiting)
        if waiting:
            assert host.shell("rm -f /dev/shm/gpuquota-node-*", user="carol").returncode != 0
        job.finish()
    assert host.check("ls /dev/shm | grep node || true") == ""


@pytest.mark.parametrize("line", ["max_reserve = 6G", "memory = 6G"])
def test_a_user_at_their_cap_waits_without_holding_others_up(host, line):
    host.write("/etc/gpuquota.conf", f"[users]\n{line}\n[user bob]\nmax_reserve = none\nmemory = none\n")
    never = host.cli("run", "--memory", "7G", *WAIT, "--", "true", user="alice")
    assert never.returncode == 125 and "7 GiB can never fit" in never.stderr
    first, second, third = (on_host(host, "alice", name, "4G") for name in "abc")
    first.receive()
    assert on_host(host, "bob", "d", "7G").receive()
    assert [entry["name"] for entry in host.json("queue")["queue"]] == ["b", "c"]
    assert host.cli("set", "a", "--memory", "7G", "--reserve", "7G", user="alice").returncode == 1
    first.finish()
    second.receive()
    assert not third.has_answered()


@pytest.mark.parametrize("outer", ["none", "1G", "6G"])
def test_the_cap_counts_reservations_inside_another_job_once(host, outer):
    host.write("/etc/gpuquota.conf", "max_reserve = 6G\n")
    run = [STAGED_CLI, "run", "--name", "outer", "--memory", "12G", "--reserve", outer, *ONE, "--",
           STAGED_CLI, "run", "--memory", "5G"]
    first = host.worker(*run, "--name", "first", "--reserve", "4G", "--", user="alice")
    first("None")
    refused = host.cli(*run[1:], "--reserve", "3G", "--", "true", user="alice")
    assert refused.returncode == 125 and "what you may reserve" in refused.stderr
    host.worker(*run, "--name", "second", "--reserve", "2G", "--", user="alice")("None")
    refused = host.cli("set", "second", "--reserve", "3G", user="alice")
    assert refused.returncode == 1 and "lets this user reserve 6 GiB" in refused.stderr
    for user in "alice", "bob":  # from the ledgers, and from the records
        card = poll(lambda: host.json("devices", user=user)["devices"][0],
                    lambda card: card["reserved_bytes"] == card["held_bytes"] == 6 * GIB)
        assert card["reserved_bytes"] == card["held_bytes"] == 6 * GIB


def test_root_can_give_a_job_more_than_the_cap(host):
    host.write("/etc/gpuquota.conf", "max_reserve = 6G\n")
    job = on_host(host, "alice", "a", "4G")
    job.receive()
    output(host.cli("set", "a", "--user", "alice", "--memory", "8G", "--reserve", "8G"))
    job("c = rm.Client(); c.allocate(GIB)")
    card = poll(lambda: host.json("devices")["devices"][0], lambda card: card["held_bytes"] == 7 * GIB)
    assert (card["reserved_bytes"], card["held_bytes"]) == (8 * GIB, 7 * GIB)


def test_a_higher_priority_goes_first(card):
    holder = start(card, "holder", "10G")
    waiters = {name: enqueue(card, name, "10G", flags=(*WAIT, "--priority", name))
               for name in ("low", "normal", "high")}
    assert [entry["priority"] for entry in card.json("queue")["queue"]] == ["high", "normal", "low"]
    holder.finish()
    assert waiters["high"].receive() == "0"
    assert queued(card) == ["normal", "low"]


@pytest.mark.parametrize("moved, priority, order", [("c", "high", "cab"), ("a", "low", "bca")])
def test_set_moves_a_waiting_job(card, moved, priority, order):
    running = start(card, "holder", "10G")
    waiters = {name: enqueue(card, name, "10G") for name in "abc"}
    output(card.cli("set", moved, "--priority", priority))
    wait_until(lambda: queued(card) == list(order))
    for place, name in enumerate(order, 1):
        running.finish()
        running = waiters[name]
        assert running.receive() == "0"
        assert queued(card) == list(order[place:])


def test_a_waiting_job_that_fits_starts_once_it_is_moved_to_the_front(card):
    start(card, "holder", "10G")
    enqueue(card, "large", "10G")
    small = enqueue(card, "small", "2G")
    output(card.cli("set", "large", "--priority", "low"))
    assert small.receive() == "0"
    assert queued(card) == ["large"]
