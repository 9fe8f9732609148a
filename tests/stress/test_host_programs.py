"""Programs that misbehave around the library. tests/system has the milder ones."""

import os
import shutil
import signal
import subprocess

import pytest
from harness import GIB, MIB, rm
from harness.machine import NEW_PID_NAMESPACE, preloading, python
from harness.needs import needs_namespaces
from harness.paths import CLI, LIBRARY, SANITIZER_RUNTIME
from harness.process import TIMEOUT
from harness.stress import STRESS, under_quota

TAKE = "c = rm.Client(); rm.status_of(c.allocate, {})".format


@pytest.mark.parametrize("scenario, output", [
    ("fork_beside_a_thread", ""), ("orphan", "the orphan got the whole quota\n"), ("close_everything", ""),
    ("dup2_over_everything", ""), ("print_to_a_closed_stdout", ""), ("cancelled_thread", ""),
    ("exit_handler", "checked in an exit handler\n")])
def test_the_quota_holds_and_ends_at_zero(machine, scenario, output):
    done = under_quota(machine, "1G", STRESS / "host_programs", scenario)
    assert (done.returncode, done.stdout) == (0, output), done.stderr
    assert {"out of memory" in line for line in done.stderr.splitlines()} == {True}
    assert machine.account()["refusals"] and machine.count() == machine.used() == 0


def test_a_raw_fork_takes_a_slot_of_its_own(machine):
    command = [*machine.prefix, "--", CLI, "run", "--name", "q", "--memory", "1G", "--",
               STRESS / "host_programs", "raw_fork"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        child = int(job.stdout.readline())
        held = machine.holders()
        job.communicate("\n", TIMEOUT)
    assert held.get(child) == 8 * MIB and job.returncode == 0


@pytest.mark.parametrize("place", ["before", "after"])
def test_calls_from_another_librarys_constructor_and_destructor(machine, place):
    libraries = [LIBRARY, STRESS / "libearly_and_late.so"][::1 if place == "after" else -1]
    done = machine.run(*preloading(*libraries, *filter(None, [SANITIZER_RUNTIME])), "/bin/true",
                       env={"GPUQUOTA_MEMORY": "1G"})
    assert (done.returncode, done.stdout) == (0, "checked in a destructor\n"), done.stderr


@pytest.mark.parametrize("driver", ["515", "530", "580"])
def test_null_pointers_and_wrong_sizes_get_the_drivers_own_errors(new_machine, driver):
    code = """
        c = rm.Client(); c.allocate(2 * MIB)
        def answer(escape, buffer, size, wrapped):
            try: rm.ioctl(c.fd, escape, buffer, size, wrapped)
            except OSError as error: return error.errno
            return buffer.raw[4:16] + buffer.raw[24:size]
        answers = []
        for escape in rm.ALLOC_OBJECT, rm.FREE, rm.CONTROL, rm.ALLOC, rm.DUP, rm.SHARE, rm.HEAP:
            for size in range(0, 200, 4):
                for wrapped in False, True:
                    body = rm.block(200, "IIII", c.handle, c.device, 0x777, rm.VIDEO_MEMORY)
                    answers += [answer(escape, None, size, wrapped), answer(escape, body, size, wrapped)]
        for command in (0x3D05, 0x3D06, 0x3D0B, 0x3D0C, 0x2080018D, 0x2080018E, 0x20801301, 0x20801303,
                        0x20802096):
            for size in 0, 3, 4, 17, 651, 3813:
                for params in None, rm.block(4000):
                    answers += [rm.status_of(c.control, c.subdevice, command, params, size)]
        answers"""
    machine = new_machine("--driver", driver)
    job = machine.job("1G")
    answers = job(code)
    assert machine.agreed() == 2 * MIB and not job.stderr()
    assert answers == machine.worker()(code)


@needs_namespaces
def test_a_reused_pid_neither_keeps_nor_frees_memory(machine):
    done = under_quota(machine, "1G", *python("""
import signal, time
def child(size, pid=None):
    if pid:
        with open("/proc/sys/kernel/ns_last_pid", "w") as last: last.write(str(pid - 1))
    reading, writing = os.pipe()
    if (new := os.fork()) == 0:
        os.write(writing, b"%d" % rm.status_of(rm.Client().allocate, size))
        time.sleep(100)
    return new, int(os.read(reading, 9))
first, status = child(GIB)
for size in 2 * MIB, GIB:
    os.kill(first, signal.SIGKILL); os.waitpid(first, 0)
    again, status = child(size, first)
    print(again == first, status, child(GIB - size + 1)[1], flush=True)
"""), before=NEW_PID_NAMESPACE)
    assert done.stdout == f"True 0 {rm.NO_MEMORY}\n" * 2, done.stderr


@needs_namespaces
def test_processes_of_one_pid_in_nested_namespaces_are_told_apart(machine):
    jobs = [machine.job("1G", inside=NEW_PID_NAMESPACE * depth) for depth in (1, 2, 3)]
    for job in jobs:
        assert job(TAKE(300 * MIB)) == 0 and job("os.getpid()") == 1
    assert machine.holders() == machine.figures() and len(machine.holders()) == 3
    assert jobs[2](TAKE(300 * MIB)) == rm.NO_MEMORY
    assert jobs[0].finish() == 0
    assert jobs[2](TAKE(424 * MIB)) == 0 and machine.agreed() == GIB


def test_a_second_copy_that_is_opened_later_counts_nothing_twice(machine, tmp_path):
    job = machine.job("1G")
    job("c = rm.Client(); c.allocate(256 * MIB)")
    other = str(shutil.copy(LIBRARY, tmp_path / "other.so"))
    job(f"import ctypes; _ = ctypes.CDLL({other!r}, os.RTLD_GLOBAL)")
    assert job(TAKE(768 * MIB)) == 0 and job(TAKE(1)) == rm.NO_MEMORY and machine.agreed() == GIB


def test_a_forked_child_pays_for_what_it_duplicates_from_its_parent(machine):
    job = machine.job("1G")
    child = job("""
        import signal
        c = rm.Client(); down, up = os.pipe(), os.pipe()
        if (child := os.fork()) == 0:
            rm.Client().dup(c.handle, int(os.read(down[0], 20))); os.write(up[1], b"x"); signal.alarm(100)
            signal.pause()
        child""")
    try:
        job("h, _ = c.allocate(64 * MIB); c.share(h); os.write(down[1], b'%d' % h)")
        job("os.read(up[0], 1); c.free(h)")
        assert machine.count() == machine.used() == 64 * MIB
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_duplicate_from_another_control_file_of_the_same_number(machine):
    job = machine.job("1G")
    job("""
        old = rm.Client(); handle, _ = old.allocate(64 * MIB); old.share(handle)
        kept = os.dup(old.fd); os.dup2(rm.open_control(), old.fd)
        rm.Client(fd=old.fd).dup(old.handle, handle); os.close(kept)""")
    assert machine.agreed() == 64 * MIB


@needs_namespaces
def test_a_request_waits_for_an_exiting_sibling_but_not_for_ever(machine):
    """A namespace's first process cannot finish exiting until all the others in it have been reaped."""
    done = under_quota(machine, "1G", *python("""
import ctypes, signal, time
c = rm.Client(); c.allocate(2 * MIB)
def start(size):
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        assert ctypes.CDLL(None).mount(b"proc", b"/proc", b"proc", 0, None) == 0
        rm.Client().allocate(size); os.write(writing, b"x"); time.sleep(100)
    os.read(reading, 1)
    return pid
assert ctypes.CDLL(None).unshare(0x20000000) == 0
first, other = start(1000 * MIB), start(2 * MIB)
os.kill(first, signal.SIGKILL)
os.waitid(os.P_PID, other, os.WEXITED | os.WNOWAIT)
began = time.monotonic()
print(rm.status_of(c.allocate, 100 * MIB), time.monotonic() - began > 0.03)
os.waitpid(other, 0); os.waitpid(first, 0)
print(rm.status_of(c.allocate, 100 * MIB))
"""), before=["unshare", "--user", "--map-root-user", "--mount"])
    assert done.stdout == f"{rm.NO_MEMORY} True\n0\n", done.stderr
