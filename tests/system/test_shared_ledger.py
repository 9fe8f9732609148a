"""The config file's machine-wide ledger, which every user can write and so truncate."""

import pytest
from harness import GIB, MIB, cuda
from harness.host import STAGED_CLI
from harness.machine import hold
from harness.process import TIMEOUT, wait_until

LEDGER = "/dev/shm/gpuquota-system.ledger"
CALLS = {
    "launch": "cuda.launch(kernel, 20_000)",
    "memory": "cuda.memory_info()",
    "total": "cuda.total_memory()",
    "nvml-memory": "nvml.memory()",
    "nvml-processes": "nvml.processes()",
}


def configure(host, text):
    host.write("/etc/gpuquota.conf", text)
    host.preload()


def truncate_as_bob(host, size):
    host.check(f"truncate -s {size} {LEDGER}", user="bob")


@pytest.mark.parametrize("size", [0, 20000])
@pytest.mark.parametrize("config", ["memory = 20G\n", "memory = 20G\ncompute = 50\n"],
                         ids=["memory", "share"])
def test_truncation_kills_nobody_in_a_launch_or_a_query(host, config, size):
    configure(host, config)
    workers = [host.worker(user="alice") for _ in CALLS]
    for worker, call in zip(workers, CALLS.values()):
        worker(f"cuda.start(); kernel = cuda.function(); {call}")
    for worker, (name, call) in zip(workers, CALLS.items()):
        worker.send(f"""
            open("/tmp/{name}", "w").close()
            while not os.path.exists("/tmp/done"):
                for _ in range(100): {call}
            {call}; cuda.code_of(cuda.alloc, 64 * MIB)""")
    wait_until(lambda: all(host.path(f"/tmp/{name}").exists() for name in CALLS))
    truncate_as_bob(host, size)
    host.write("/tmp/done", "")
    for worker in workers:
        assert worker.receive() == cuda.OUT_OF_MEMORY
        [line] = worker.stderr()
        assert "cut short or overwritten while in use" in line


@pytest.mark.parametrize("call", ["cuda.code_of(cuda.alloc, 64 * MIB)", "cuda.free(held)"],
                         ids=["alloc", "free"])
def test_an_allocation_looks_for_truncation_however_recently_the_last_did(host, call):
    configure(host, "memory = 20G\n")
    worker = host.worker(user="alice")
    hold(worker, 64)
    worker(f"cuda.free(cuda.alloc(64 * MIB)); os.truncate({LEDGER!r}, 0); {call}")
    assert "cut short" in worker.stderr()[0]


def test_queries_follow_other_users_and_new_limits(host):
    configure(host, "memory = 8G\n")
    alice, bob = host.worker(user="alice"), host.worker(STAGED_CLI, "run", "--", user="bob")
    own = hold(alice, 2)
    free = alice("cuda.memory_info()[0]")
    other = hold(bob, 1024)
    assert alice("cuda.memory_info()[0]") < free - GIB
    before = alice("cuda.memory_info()[0]")
    bob("cuda.alloc(64 * MIB)")
    assert alice("cuda.memory_info()[0]") == before - 64 * MIB
    assert {pid for pid, _ in alice("nvml.processes()")} == {own, other}
    bob.send("os._exit(0)")
    wait_until(lambda: alice("cuda.memory_info()[0]") == free)
    assert alice("{cuda.memory_info()[0] for _ in range(1000)}") == {free}
    assert host.cli("set", LEDGER, "--memory", "6G").returncode == 0
    assert alice("cuda.memory_info()") == (free - 2 * GIB, 6 * GIB)


def test_a_share_that_is_set_later_paces_launches_and_counts_their_time(host):
    configure(host, "memory = 8G\n")
    alice = host.worker(user="alice")
    alice("cuda.start(); kernel = cuda.function(); cuda.launch(kernel, 1000)")
    assert host.cli("set", LEDGER, "--compute", "25").returncode == 0
    seconds = alice("""
        time.sleep(0.02); start = time.monotonic()
        for _ in range(200): cuda.launch(kernel, MS)
        cuda.synchronize(); time.monotonic() - start""")
    assert seconds > 0.5  # 0.2 s at a quarter, less the credit for idle time
    wait_until(lambda: host.quota(LEDGER)["gpus"][0]["gpu_seconds"] > 0.15)


def test_truncation_does_not_kill_a_container_as_it_exits(host):
    configure(host, "memory = 20G\n")
    worker = host.worker("env", "CUDA_DEVICE_MEMORY_LIMIT=2g", user="alice")
    hold(worker, 64)
    worker.send(f"import ctypes; os.truncate({LEDGER!r}, 0); ctypes.CDLL(None).exit(0)")
    assert worker.process.wait(TIMEOUT) == 0
