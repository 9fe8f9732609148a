"""`explain` names who took the memory, also after they have gone, and its advice can be followed."""

import os
import pwd
import re
import signal

import pytest
from harness import CONTEXT_BYTES, GIB, MIB
from harness.host import STAGED_CLI
from harness.machine import NEW_PID_NAMESPACE, hold, python
from harness.paths import CLI
from harness.process import output, wait_until

CRASH = "cuda.start(); cuda.alloc(GIB); cuda.alloc(4 * GIB)"
ME = pwd.getpwuid(os.geteuid()).pw_name


def run(machine, code, *flags, before=()):
    return machine.run(*before, CLI, "run", "--name", "q", *flags, "--", *python(code))


def said(source, **options):
    return " ".join(output(source.cli("explain", "q", **options)).split())


def ranks(machine, count, *memory, flags=()):
    return [machine.job(*memory, flags=flags, env={"RANK": rank, "LOCAL_RANK": rank})
            for rank in range(count)]


def figures(found, *keys):
    return [tuple(neighbour[key] for key in keys) for neighbour in found["neighbours"]]


def test_the_neighbours_on_a_full_card_are_known_after_they_have_ended(machine):
    plain, limited = machine.worker(), machine.job("6G", name="serve")
    pids = hold(plain, 7168), hold(limited, 4096)
    crash = run(machine, CRASH, "--memory", "8G")
    assert f"7.51 GiB by your PID {pids[0]} (" in crash.stderr and "gpuquota top" not in crash.stderr
    assert f"4.51 GiB by your PID {pids[1]} in the quota serve" in crash.stderr
    assert "GPU 1 was idle" in crash.stderr
    assert f"To end it: kill {pids[0]}" in said(machine) and "gpuquota kill serve" in said(machine)
    for worker in plain, limited:
        worker.finish()
    found = machine.json("explain", "q")
    assert found["cause"] == "card_full" and found["failure"]["idle_gpus"] == [1]
    assert figures(found, "pid", "user", "quota", "used_bytes", "running", "action") == [
        (pids[0], ME, None, CONTEXT_BYTES + 7 * GIB, False, None),
        (pids[1], ME, "serve", CONTEXT_BYTES + 4 * GIB, False, None)]
    assert all("harness.repl" in command for command, in figures(found, "command"))
    assert re.search(f"{pids[1]} {ME} serve 4.51 GiB .*harness.repl", said(machine))
    assert "kill" not in said(machine) and "none of the others" in said(machine)


def test_a_neighbours_long_command_ends_in_a_mark(machine):
    hold(machine.worker("sh", "-c", f'exec "$@" {"x" * 200}', "sh"), 12288)
    run(machine, CRASH)
    assert re.search(r"GiB  /\S+python.*xxx\.\.\.$", output(machine.cli("explain", "q")), re.MULTILINE)


def test_an_unused_reservation_is_a_holder_and_its_fix_works(machine):
    hold(machine.job(name="keep", flags=["--reserve", "12G"]), 1024)
    run(machine, CRASH)
    found = machine.json("explain", "q")
    assert figures(found, "quota", "reservation", "used_bytes") == [
        ("keep", True, 11 * GIB - CONTEXT_BYTES), ("keep", False, GIB + CONTEXT_BYTES)]
    output(machine.cli(*found["neighbours"][0]["action"].split(": gpuquota ")[1].split()))
    wait_until(lambda: machine.used() < 2 * GIB)
    assert run(machine, CRASH).returncode == 0


def test_the_jobs_own_reservation_and_workers_are_no_neighbours(machine):
    first, second = (machine.job("15G", flags=["--reserve", "3G"]) for _ in range(2))
    other = hold(machine.worker(), 11264)
    hold(first, 64)
    second("cuda.start(); cuda.code_of(cuda.alloc, 6 * GIB)")
    assert figures(machine.json("explain", "q"), "pid") == [(other,)]


def test_the_largest_neighbours_are_kept_and_the_rest_counted(machine):
    machine.worker()("""
        import subprocess, sys
        code = 'from harness import rm; rm.Client().allocate({} << 20); print(flush=True); input()'
        children = [subprocess.Popen([sys.executable, '-S', '-c', code.format(700 + 2 * i)],
                                     stdin=subprocess.PIPE, stdout=subprocess.PIPE) for i in range(18)]
        for child in children: child.stdout.readline()""")
    run(machine, CRASH)
    found = machine.json("explain", "q")
    assert figures(found, "used_bytes") == [((700 + 2 * i) * MIB,) for i in range(17, 1, -1)]
    assert found["neighbours_left_out"] == 2 and "and less by 15 more" in found["explanation"]


@pytest.mark.needs_namespaces
@pytest.mark.parametrize("driver", ["535.98", "580"])
def test_a_container_names_no_pid_that_it_cannot_see(new_machine, driver):
    machine = new_machine("--driver", driver)
    hold(machine.worker(), 8192)
    hold(machine.job(name="serve"), 3072)
    wait_until(lambda: machine.json("status", "serve") and "3.51 GiB by your quota serve" in run(
        machine, CRASH, before=NEW_PID_NAMESPACE).stderr)
    assert figures(machine.json("explain", "q"), "pid", "quota") == [(None, "serve")]
    assert "could not see who held the other 8.5" in said(machine) and "of a container" in said(machine)


def test_a_colleague_is_named_and_only_root_is_told_to_kill(host):
    notebook = host.worker(STAGED_CLI, "run", "--name", "lab", "--", user="bob")
    pid = hold(notebook, 12288)
    host.worker(STAGED_CLI, "run", "--name", "q", "--", user="alice")(
        "cuda.start(); cuda.code_of(cuda.alloc, 4 * GIB)")
    assert figures(host.json("explain", "q", user="alice"), "pid", "user", "quota") == [(pid, "bob", "lab")]
    assert "Ask bob" in said(host, user="alice") and "kill" not in said(host, user="alice")
    assert f"gpuquota kill {pid}" in said(host)


def test_a_process_that_proc_hides_is_known_by_its_pid_and_size(host):
    host.check("mount -o remount,hidepid=2 /proc")
    pid = hold(host.worker(user="bob"), 12288)
    host.worker(STAGED_CLI, "run", "--name", "q", "--", user="alice")(
        "cuda.start(); cuda.code_of(cuda.alloc, 4 * GIB)")
    assert figures(host.json("explain", "q", user="alice"), "pid", "user", "command", "used_bytes") == [
        (pid, None, None, CONTEXT_BYTES + 12 * GIB)]
    assert "/proc hides its owner" in said(host, user="alice")


def test_the_users_own_notebook_is_found_in_the_users_quota(host):
    host.write("/etc/gpuquota.conf", "[users]\nmemory = 6G\n")
    host.preload()
    notebook = host.worker(user="alice")
    pid = hold(notebook, 3072)
    host.worker(STAGED_CLI, "run", "--name", "q", "--", user="alice")(
        "cuda.start(); cuda.code_of(cuda.alloc, 3 * GIB)")
    assert f"To end it: kill {pid}" in said(host, user="alice")
    notebook("for _ in range(5): cuda.code_of(cuda.alloc, 5 * GIB)")  # overwrites the enclosing record
    notebook.finish()
    found = host.json("explain", "q", user="alice")
    assert figures(found, "pid", "user", "used_bytes") == [(pid, "alice", CONTEXT_BYTES + 3 * GIB)]
    assert "the enclosing quota alice is full" in found["explanation"]


def test_memory_that_a_forked_child_keeps_is_traced_to_the_child(machine):
    parent = machine.job("4G")
    pid = hold(parent, 2048)
    child = parent("import signal\nchild = os.fork()\nif not child: signal.pause()\nchild")
    try:
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not os.path.exists(f"/proc/{pid}"))
        run(machine, CRASH)
        assert f"which it forked, keeps its memory. To end that: kill {child}" in said(machine)
        run(machine, "cuda.start(); cuda.alloc(14 * GIB)", before=["env", f"GPUQUOTA_DIR={machine.folder}"])
        assert "fuser" in said(machine, env={"GPUQUOTA_DIR": machine.folder})
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("limit, visible", [((), {}), (("15G",), {"CUDA_VISIBLE_DEVICES": "0"})])
def test_all_ranks_on_one_gpu_while_others_are_idle(new_machine, limit, visible):
    machine = new_machine("--gpus", 4)
    hold(machine.worker(), 4096, gpu=2)
    for rank in range(3):
        worker = machine.job(*limit, env={"RANK": rank, **visible})
        worker("cuda.start(); cuda.code_of(cuda.alloc, 6 * GIB)")
    found = machine.json("explain", "q")
    assert (found["cause"], found["explanation"]) == (
        "ranks_share_gpu", "3 ranks were all on GPU 0 while GPUs 1, 3 were idle.")
    assert "set_device" in found["fix"] and "GPU with more" not in found["fix"]


def test_ranks_on_the_only_gpu_are_not_told_to_spread(new_machine):
    machine = new_machine("--gpus", 1)
    for worker in ranks(machine, 2):
        worker("cuda.start(); cuda.code_of(cuda.alloc, 9 * GIB)")
    found = machine.json("explain", "q")
    assert (found["cause"], found["note"]) == ("card_too_small", None)


@pytest.mark.parametrize("peer, cause", [
    (3072, "uneven_ranks"), (9216, "card_too_small"), (2, "card_too_small")])
def test_one_rank_far_above_peers_that_have_started_their_work(machine, peer, cause):
    first, second = ranks(machine, 2)
    hold(second, peer, gpu=1)
    hold(first, 12288)
    first("cuda.code_of(cuda.alloc, 5 * GIB)")
    found = machine.json("explain", "q")
    assert found["cause"] == cause
    told = "rank 0 held 12.5 GiB, while no other rank has held more than 3.51 GiB" in found["explanation"]
    assert told == (cause == "uneven_ranks")


def test_steady_growth_suggests_a_leak(machine):
    """tests/unit/test_growth.c has the shapes. A busy machine can make a run uneven, so it is repeated."""
    leak = "import time\ncuda.start(); cuda.alloc(GIB)\nwhile True: cuda.alloc(32 * MIB); time.sleep(0.03)"
    wait_until(lambda: "suggests a leak" in run(machine, leak, "--memory", "3G").stderr)
    found = machine.json("explain", "q")
    assert found["cause"] == "steady_growth" and found["failure"]["growth_seconds"] >= 1
    assert 256 * MIB <= found["failure"]["growth_bytes"] <= 1536 * MIB


@pytest.mark.parametrize("afterwards, outcome", [
    ("", "out_of_memory"), ("cuda.alloc(2 * MIB)", "out_of_memory"),
    ("cuda.launch(cuda.function(), 1)", "recovered"), ("cuda.alloc(GIB)", "recovered")])
def test_only_a_process_that_went_on_to_work_has_recovered(machine, afterwards, outcome):
    job = machine.job("2G")
    job(f"cuda.start(); cuda.launch(cuda.function(), 1); cuda.code_of(cuda.alloc, 8 * GIB); {afterwards}")
    assert machine.json("explain", "q")["outcome"] == outcome
    job.finish()
    found = machine.json("explain", "q")
    assert (found["outcome"], found["quota"]["exit_code"]) == (outcome, 0)
    assert ("exited with code 0" in said(machine)) == (outcome == "out_of_memory")


def test_work_before_a_failure_is_no_recovery_in_a_process_with_two_driver_clients(machine):
    job = machine.job("2G")
    job("cuda.start(); video = rm.Client(); video.allocate(2 * MIB)")
    job("cuda.code_of(cuda.alloc, 8 * GIB); cuda.launch(cuda.function(), 1)")
    assert machine.json("explain", "q")["outcome"] == "recovered"
    job("cuda.code_of(cuda.alloc, 8 * GIB)")
    assert machine.json("explain", "q")["outcome"] == "out_of_memory"


@pytest.mark.parametrize("afterwards", [
    "None", "cuda.code_of(cuda.alloc, 3 * GIB); cuda.alloc(GIB)", "cuda.code_of(cuda.alloc, 9 * GIB)"],
    ids=["healthy", "recovered", "another cause"])
def test_stray_ranks_get_their_fix_in_any_case(machine, afterwards):
    first, second = ranks(machine, 2, "4G")
    hold(first, 512)
    second("cuda.start(0); cuda.start(1); cuda.alloc(GIB)")
    first(afterwards)
    for _ in "running", "ended":
        found = machine.json("explain", "q")
        assert "rank 1 left 518 MiB" in found["note"] and "set_device" in found["fix"]
        assert "Nothing to fix" not in said(machine)
        for worker in first, second:
            worker.close_stdin()
            worker.process.wait()


@pytest.mark.parametrize("flags, mebibytes, advice", [
    ((), 15700, "use a larger GPU than this one."),
    (("--memory", "16G"), 15700, "use a larger GPU than this one."),
    (("--memory", "8G"), 15600, "at least 100% (--memory of gpuquota run)."),
    (("--memory", "8G"), 20480, "use a GPU with more than 20.5 GiB.")])
def test_no_size_is_advised_that_the_card_has(machine, flags, mebibytes, advice):
    run(machine, f"cuda.start(); cuda.alloc({mebibytes} * MIB)", *flags)
    assert machine.json("explain", "q")["fix"].endswith(advice)


def test_a_limit_is_advised_only_if_it_would_help(machine):
    run(machine, CRASH, "--memory", "2G", before=[CLI, "run", "--memory", "3G", "--"])
    assert "have an enclosing quota raised too, which allows 3 GiB" in said(machine)
    machine.job("2G")("cuda.start(); cuda.code_of(cuda.alloc, 2 * GIB)")
    output(machine.cli("set", "q", "--memory", "4G"))
    assert "the limit has been raised since" in said(machine)
