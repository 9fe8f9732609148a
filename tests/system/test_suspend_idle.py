"""Idle jobs are suspended by themselves, wake at their next call, and take turns on a card."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import CONTEXT_BYTES, GIB, cuda
from harness.host import STAGED_CLI
from harness.machine import hold
from harness.process import output, poll, wait_until
from harness.suspend import LARGE, await_line, await_state, fill

SOON = ("--idle-suspend", "0.2s")
SERVER = ("--wait", "--idle-suspend", "1h")
CALLS = {
    "launch": "cuda.launch(kernel, 1000, stream)",
    "memset": "cuda.call('cuMemsetD8_v2', data + 64, 1, 64)",
    "alloc and free": "cuda.free(cuda.alloc(2 * MIB))",
    "host memory": "cuda.get('cuMemAllocHost_v2', 4096)",
    "new stream": "cuda.stream()",
    "context sync": "cuda.synchronize()",
    "stream sync": "cuda.call('cuStreamSynchronize', stream)",
    "stream query": "cuda.call(cuda.proc_address('cuStreamQuery'), stream)",
    "event query": "cuda.call('cuEventQuery', event)",
    "event sync": "cuda.call('cuEventSynchronize', event)",
    "release": "cuda.start(); cuda.call('cuDevicePrimaryCtxRelease_v2', 0)",
    "init": "cuda.init()",
    "private": "cuda.call(cuda.private_launch())",
}
QUERIES = """(
    cuda.memory_info(), cuda.total_memory(), cuda.uuid(), cuda.get('cuCtxGetDevice', kind=ctypes.c_int),
    cuda.get('cuDeviceGetAttribute', 16, 0, kind=ctypes.c_int), cuda.call('cuCtxSetCurrent', context),
    cuda.call('cuDeviceGetName', name := ctypes.create_string_buffer(99), 99, 0), name.value)"""


@pytest.fixture
def card(new_machine):
    return new_machine("--gpus", "1", "--memory", "2G")


def stays_running(machine, name="q"):
    time.sleep(1.5)
    return machine.quota(name)["suspends"] == 0


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_any_call_wakes_it_from_eight_threads_at_once(machine, call):
    job = machine.job("2G", flags=SOON)
    fill(job)
    job(f"def call(_):\n    cuda.call('cuCtxSetCurrent', context); together.wait(); {call}")
    job("from concurrent.futures import ThreadPoolExecutor; together = threading.Barrier(8)")
    wait_until(lambda: machine.used() == 0)
    assert job("len(list(ThreadPoolExecutor(8).map(call, range(8)))), intact()") == (8, True)


@pytest.mark.parametrize("memory", [["2G"], []])
def test_queries_neither_wake_it_nor_keep_it_awake(machine, memory):
    job = machine.job(*memory, flags=("--idle-suspend", "1h"))
    fill(job)
    before = job(QUERIES)
    output(machine.cli("set", "q", *SOON))
    wait_until(lambda: job(QUERIES) and machine.quota()["state"] == "suspended")
    assert job(QUERIES) == before and machine.used() == 0 and machine.quota()["wakes"] == 0


def test_a_long_kernel_is_not_idleness(machine):
    job = machine.job("2G", flags=("--idle-suspend", "1h"))
    fill(job)
    job("cuda.launch(kernel, 1000_000 * MS, stream)")
    output(machine.cli("set", "q", *SOON))
    assert stays_running(machine) and job("cuda.status('cuStreamQuery', stream)") == cuda.NOT_READY
    machine.kill(job)


def test_one_busy_process_keeps_the_whole_job_awake_and_one_call_wakes_it(machine):
    idle, busy = (machine.job("2G", flags=("--idle-suspend", "1h")) for _ in range(2))
    fill(idle), fill(busy)
    busy("cuda.launch(kernel, 4000 * MS, stream); waiter = threading.Thread("
         "target=lambda: cuda.call('cuStreamSynchronize', stream)); waiter.start()")
    before = machine.used()
    output(machine.cli("set", "q", *SOON))
    wait_until(lambda: machine.used() < before)
    assert busy("waiter.join(0.5); not waiter.is_alive()")
    await_state(machine, "suspended")
    output(machine.cli("set", "q", "--idle-suspend", "none"))
    assert idle("intact()") and poll(machine.used, before.__eq__) == before


def test_a_refusal_is_reported_once_and_the_job_runs_on(machine):
    job = machine.job("2G", flags=("--idle-suspend", "1h"))
    fill(job)
    job("managed = cuda.alloc_managed(2 * MIB)")
    output(machine.cli("set", "q", *SOON))
    assert "uses managed memory" in await_line(job, "this idle job cannot be suspended")
    job("cuda.free(managed)")
    await_state(machine, "suspended")
    assert job("intact()") and len(job.stderr()) == 1


def test_it_works_without_run(machine):
    job = machine.preloaded(IDLE_SUSPEND="0.2s", RESERVE="1G")
    fill(job)
    for _ in range(2):
        wait_until(lambda: machine.used() == 0)
        assert job("intact()")


def test_the_next_program_of_a_script_takes_the_reservation_back(card):
    shell, first = (card.job(flags=("--reserve", "1G", *SOON)) for _ in range(2))
    fill(first)
    wait_until(lambda: card.used() == 0)
    first.finish()
    output(card.cli("set", "q", "--idle-suspend", "none"))
    fill(shell)
    assert poll(card.used, GIB.__eq__) == GIB and card.quota()["state"] == "running"


def test_a_users_notebooks_sleep_and_wake_one_by_one_within_the_limit(host):
    host.write("/etc/gpuquota.conf", "[users]\nmemory = 1500M\nidle_suspend = 1h\n")
    host.preload()
    first, second = (host.worker(user="alice") for _ in range(2))

    def account():
        return host.quota("alice")["gpus"][0]
    fill(first, LARGE)
    output(host.cli("set", "alice", *SOON))
    wait_until(lambda: account()["suspended_bytes"] == LARGE)
    output(host.cli("set", "alice", "--idle-suspend", "1h"))
    fill(second, LARGE)
    assert (account()["used_bytes"], account()["suspended_bytes"]) == (LARGE, LARGE)
    assert first("intact()") and second("intact()"), "each goes early for the other"
    assert account()["peak_bytes"] == LARGE and account()["refusals"] == 0


def test_a_new_process_needs_no_room_for_its_users_sleeping_notebooks(host):
    host.write("/etc/gpuquota.conf", "[users]\nmemory = 1500M\nidle_suspend = 0.2s\n")
    host.preload()
    for count in range(1, 4):
        notebook = host.worker(user="alice")
        fill(notebook, LARGE)
        wait_until(lambda: host.quota("alice")["gpus"][0]["suspended_bytes"] == count * LARGE)
    assert notebook("intact()")


def test_a_job_with_a_reservation_wakes_under_a_lowered_users_limit(host):
    host.write("/etc/gpuquota.conf", "[users]\nmemory = 4G\n")
    host.preload()
    fill(job := host.worker(STAGED_CLI, "run", "--name", "q", "--reserve", "0=3G", *SOON, "--", user="alice"))
    wait_until(lambda: host.quota("q", "alice")["state"] == "suspended")
    output(host.cli("set", "alice", "--memory", "2G"))
    assert job("intact()")


# Taking turns

def test_servers_that_do_not_fit_together_take_turns(card):
    servers = {}
    for name in "abc":
        servers[name] = card.job("1300M", name=name, flags=SERVER)
        fill(servers[name], LARGE)

    def client(name):
        chance = random.Random(name)
        return [time.sleep(chance.random() / 3) or servers[name]("intact()") for _ in range(4)]
    assert list(ThreadPoolExecutor(3).map(client, servers)) == [[True] * 4] * 3
    assert all(1 <= card.quota(name)["suspends"] <= 5 for name in "ab")


def test_only_as_many_go_as_the_waiter_needs(new_machine):
    machine = new_machine("--gpus", "1", "--memory", "3G")
    for name in "ab":
        fill(machine.job("1300M", name=name, flags=SERVER), LARGE)
    machine.job("1300M", name="c", flags=("--wait",))("None")
    time.sleep(1)
    assert sorted(machine.quota(name)["state"] for name in "ab") == ["running", "suspended"]


def test_none_goes_in_vain(card):
    hold(card.worker(), 2)
    fill(card.job("700M", flags=SERVER))
    await_line(card.job(f"{2 * GIB - CONTEXT_BYTES}B", name="large", flags=("--wait",)), "is waiting for")
    time.sleep(3)
    assert stays_running(card)


def test_a_job_stays_awake_for_three_times_its_last_swap(card):
    job = card.job("1300M", flags=SERVER)
    fill(job, LARGE)
    job("os.environ['GPUSIM_RESTORE_MS'] = '1000'")
    output(card.cli("suspend", "q"))
    began = time.monotonic()
    output(card.cli("resume", "q"))
    card.job("1300M", name="next", flags=("--wait",))("None")
    assert time.monotonic() - began > 1 + 3


def test_a_job_without_the_setting_never_goes(card):
    fill(card.job("1300M", flags=("--wait",)), LARGE)
    await_line(card.job("1300M", name="next", flags=SERVER), "is waiting for")
    time.sleep(3)
    assert stays_running(card)


def test_a_wake_that_fits_is_not_kept_behind_a_waiter_that_does_not(card):
    fill(server := card.job(flags=SOON))
    fill(card.job(name="client"), LARGE)  # would end once the server has answered
    await_state(card, "suspended")
    await_line(card.job("1300M", name="next", flags=("--wait",)), "is waiting for")
    assert server("intact()")


def test_a_users_jobs_take_turns_within_the_users_limit(host):
    host.write("/etc/gpuquota.conf", "[users]\nmemory = 1500M\nidle_suspend = 1h\n")
    host.preload()
    jobs = []
    for name in "ab":
        flags = "--name", name, "--memory", "1300M", "--wait"
        jobs.append(host.worker(STAGED_CLI, "run", *flags, "--", user="alice"))
        fill(jobs[-1], LARGE)
    assert jobs[0]("intact()") and jobs[1]("intact()")
