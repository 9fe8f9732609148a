"""Many handles, many processes and many rounds, through the library and on the simulator alone."""

import itertools
import os
import time
from pathlib import Path

from harness import GIB, KIB, MIB, rm
from harness.machine import Machine, preloading
from harness.paths import PROGRAMS


def test_a_hundred_thousand_handles(machine):
    """tests/unit/test_hashtable.c shows that the work for each does not grow."""
    job = machine.job("8G")
    job("c = rm.Client()\nfor _ in range(100000): c.allocate(1)")
    assert machine.agreed() == 100000 * 64 * KIB
    job("c.free(c.device)")
    assert machine.agreed() == 0


def test_a_thousand_and_twenty_four_processes_share_one_quota(machine):
    job = machine.job("1G")
    job("""
        release, hold = os.pipe()
        ready, report = os.pipe()
        for _ in range(1024):
            if not os.fork():
                try:
                    c = rm.Client(); c.allocate(MIB)
                    os.set_inheritable(c.fd, True); os.dup2(release, 0); os.dup2(report, 1)
                    os.execve("/bin/sh", ["sh", "-c", "echo; read line"], {})
                finally:
                    os.write(report, b"x"); os._exit(1)
            assert os.read(ready, 1) == b"\\n"
    """)
    assert job("c = rm.Client(); rm.status_of(c.allocate, 1)") == rm.NO_MEMORY
    assert machine.holders() == machine.figures()
    assert machine.agreed() == GIB
    job("os.close(hold)\nfor _ in range(1024): os.wait()\nc.allocate(GIB)")


JOIN = """
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096)); clients = []
    for _ in range(1000): clients.append(rm.Client()); clients[-1].allocate(MIB)
"""


def test_the_lock_tests_of_a_thousand_joins_are_linear(machine):
    """Reaping is spaced by time, so it is kept out of the count: no join sets a new peak."""
    job = machine.job("2G", inside=preloading(PROGRAMS / "libcount_lock_tests.so"))
    job("c = rm.Client(); c.free(c.allocate(2 * GIB)[0])")
    job(JOIN)
    lock_tests = job("import ctypes; ctypes.c_long.in_dll(ctypes.CDLL(None), 'lock_tests').value")
    assert 1000 <= lock_tests < 20 * 1000
    assert machine.agreed() == 1000 * MIB


def test_an_idle_profile_of_a_thousand_slots_takes_a_small_part_of_a_core(machine, tmp_path):
    job = machine.job("2G", flags=[f"--profile={tmp_path}/profile.json"])
    job(JOIN)
    stat = Path(f"/proc/{job.process.pid}/stat")
    assert len(os.listdir(stat.parent / "task")) > 1, "this is not the process with the recorder's thread"

    def cpu_seconds():
        return sum(map(int, stat.read_text().rpartition(")")[2].split()[11:13])) / os.sysconf("SC_CLK_TCK")

    cpu, start = cpu_seconds(), time.monotonic()
    time.sleep(3)
    assert cpu_seconds() - cpu < 0.1 * (time.monotonic() - start)


def test_fifty_six_mig_instances_are_all_counted(new_machine):
    split = [word for gpu in range(8) for word in ("--mig", f"{gpu}=" + ",".join(["1G"] * 7))]
    machine = new_machine("--gpus", "8", *split)
    job = machine.job("64M")
    instances = [(gpu, instance["swizz_id"]) for gpu in range(8) for instance in machine.gpu(gpu)["mig"]]
    job("clients = []")
    for gpu, instance in instances:
        job(f"c = rm.Client({gpu}); c.subscribe({instance}); clients.append(c); c.allocate(64 * MIB)")
        assert job("rm.status_of(c.allocate, 1)") == rm.NO_MEMORY
    counted = {(gpu["index"], gpu["mig_instance"]): gpu["used_bytes"] for gpu in machine.quota()["gpus"]}
    assert len(instances) == 56 and [counted[key] for key in instances] == [64 * MIB] * 56


def test_ten_thousand_rounds_in_every_order_do_not_drift(machine):
    exporter, importer = machine.job("6M"), machine.job("6M")
    out, back = (end.fileno() for end in machine.sockets)
    steps = list(itertools.permutations(["free", "close", "release", "close the copy"]))
    # Both walk through the same steps, and meet after each one of their own.
    common = f"""
        import socket
        c = rm.Client(); c.allocate(2 * MIB); orders = {steps}
        def walk(number, mine):
            for step in orders[number % len(orders)]:
                if step in mine: mine[step](); link.send(b"x")
                else: link.recv(1)
    """
    exporter(common), importer(common)
    exporter.send(f"""
        link = socket.socket(fileno={out}); link.settimeout(60)
        for number in range(10000):
            handle, _ = c.allocate(2 * MIB); fd = c.export([handle])
            socket.send_fds(link, [b"x"], [fd]); link.recv(1)
            walk(number, {{"free": lambda: c.free(handle), "close": lambda: os.close(fd)}})""")
    importer.send(f"""
        link = socket.socket(fileno={back}); link.settimeout(60)
        for number in range(10000):
            [fd] = socket.recv_fds(link, 1, 1)[1]; [handle] = c.import_(fd); link.send(b"x")
            walk(number, {{"release": lambda: c.free(handle), "close the copy": lambda: os.close(fd)}})""")
    exporter.receive(), importer.receive()
    account = machine.account()
    assert account["used_bytes"] == machine.used() == 4 * MIB
    assert (account["peak_bytes"], account["refusals"]) == (6 * MIB, 0)


def test_the_simulator_holds_a_hundred_thousand_handles(tmp_path):
    with Machine(tmp_path, "--gpus", "32") as machine:
        worker = machine.worker()
        worker("c = rm.Client(31)\nfor _ in range(100000): c.allocate(1)")
        assert machine.figures(31) == {worker.process.pid: 100000 * 64 * KIB}
        worker.kill()
        assert machine.used(31) == 0


def test_the_simulator_holds_eleven_hundred_processes(tmp_path):
    with Machine(tmp_path) as machine:
        worker = machine.worker()
        worker("""
            release, hold = os.pipe()
            ready, report = os.pipe()
            for _ in range(1100):
                if not os.fork():
                    try:
                        c = rm.Client(); c.allocate(MIB)
                        for fd in c.fd, release: os.set_inheritable(fd, True)
                        os.dup2(release, 0); os.dup2(report, 1)
                        os.execlp("sh", "sh", "-c", "echo; read line")
                    finally:
                        os.write(report, b"x"); os._exit(1)
                os.read(ready, 1)
        """)
        assert list(machine.figures().values()) == [MIB] * 1100
        assert worker("len(rm.Client().pids())") == 950
        worker("os.close(hold)\nfor _ in range(1100): os.wait()")
        assert machine.used() == 0
