"""The library's start: beside the dynamic loader, after a passing fault, and after a change of user."""

import pytest
from harness import CONTEXT_BYTES, GIB, MIB, cuda, rm
from harness.host import SIMULATED, USERS
from harness.machine import preloading
from harness.paths import LIBRARY, PROGRAMS
from harness.process import output, wait_until

RACE = [PROGRAMS / "loader_race", PROGRAMS / "libstarts_in_constructor.so"]
FILL = "sum(cuda.code_of(cuda.alloc, 512 * MIB) == 0 for _ in range(16))"


def test_a_constructor_starts_nvml_while_another_preload_looks_up_ioctl(machine):
    libraries = preloading(LIBRARY, PROGRAMS / "libneighbour.so")
    assert output(machine.run(*libraries, *RACE, env={"GPUQUOTA_MEMORY": "2G"})).split()[0] == "2048"


def test_a_constructor_starts_nvml_while_the_name_service_is_loaded(host):
    host.write("/etc/gpuquota.conf", "[users]\nmemory = 2G\n[user alice]\nmemory = 3G\n")
    host.write("/etc/nsswitch.conf", "passwd: files hesiod\n")
    host.preload()
    host.check(f"cp {RACE[0]} {RACE[1]} /stage")
    command = f"{SIMULATED} /stage/{RACE[0].name} /stage/{RACE[1].name}"
    assert host.check(f"setpriv --reuid=62000 --regid=62000 --clear-groups {command}") == "2048"


def test_a_full_stderr_holds_up_only_the_thread_that_writes(machine):
    job = machine.job("16M")
    job("""
        import fcntl, threading
        reader, writer = os.pipe()
        os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)))
        os.dup2(writer, 2)
        c = rm.Client()
        threading.Thread(target=rm.status_of, args=(c.allocate, GIB), daemon=True).start()""")
    wait_until(lambda: any(gpu["refusals"] for gpu in machine.quota()["gpus"]))
    assert job("rm.status_of(rm.Client().allocate, 8 * MIB)") == 0


def test_a_missing_folder_is_tried_again(machine, tmp_path):
    job = machine.preloaded(MEMORY="16M", LEDGER=tmp_path / "later" / "q.ledger")
    assert job("c = rm.Client(); rm.status_of(c.allocate, 8 * MIB)") == rm.NO_MEMORY
    (tmp_path / "later").mkdir()
    assert job("[rm.status_of(c.allocate, 8 * MIB) for _ in range(3)]") == [0, 0, rm.NO_MEMORY]
    assert job("c.heap_info()[0]") == 16 * MIB


def test_a_limit_returns_when_a_fault_that_was_let_through_has_passed(machine, tmp_path):
    job = machine.preloaded(MEMORY="16M", LEDGER=tmp_path / "later" / "q.ledger", ON_ERROR="allow")
    assert job("c = rm.Client(); rm.status_of(c.allocate, 32 * MIB)") == 0
    (tmp_path / "later").mkdir()
    wait_until(lambda: job("rm.status_of(lambda: c.free(c.allocate(32 * MIB)[0]))") == rm.NO_MEMORY)


def test_a_passing_lack_of_descriptors_is_tried_again(machine):
    job = machine.preloaded(MEMORY="16M")
    job("""
        import resource
        fd, limits = rm.open_control(), resource.getrlimit(resource.RLIMIT_NOFILE)
        rm.driver_version = lambda version=rm.driver_version(): version
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        c = rm.Client(None, fd)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        c.device, c.subdevice = c.attach(0)""")
    [line] = job.stderr()
    assert "Too many open files" in line and "gpuquota.conf" not in line
    assert job("[rm.status_of(c.allocate, 8 * MIB) for _ in range(3)]") == [0, 0, rm.NO_MEMORY]


def test_queries_of_every_mig_instance_take_no_room_in_the_ledger(new_machine):
    sevenths = [word for gpu in range(8) for word in ("--mig", f"{gpu}=" + ",".join(["2G"] * 7))]
    machine = new_machine("--gpus", "8", *sevenths)
    job = machine.job("1G", env={"CUDA_VISIBLE_DEVICES": machine.gpu(7)["mig"][6]["uuid"]})
    totals = job("[nvml.memory(uuid)['total'] for gpu in range(8) for uuid in nvml.mig_uuids(gpu)]")
    assert totals == [GIB] * 56
    assert job("cuda.start(); cuda.code_of(cuda.alloc, GIB)") == cuda.OUT_OF_MEMORY
    instances = [gpu for gpu in machine.quota()["gpus"] if gpu["mig_instance"] is not None]
    assert [(gpu["index"], gpu["used_bytes"]) for gpu in instances] == [(7, CONTEXT_BYTES)]


@pytest.mark.parametrize("forks", [True, False])
def test_a_server_that_becomes_a_user_enters_that_users_quota(host, forks):
    host.write("/etc/gpuquota.conf", "[users]\nmemory = 2G\n[user root]\nmemory = none\n")
    host.preload()
    server = host.worker()
    server("nvml.memory()")
    if forks:
        server("pid = os.fork()\nif pid: os.waitpid(pid, 0); os._exit(0)")
    server(f"os.setuid({USERS['alice']}); cuda.start()")
    assert server("cuda.memory_info()[1]") == 2 * GIB
    assert server(FILL) == 2
    [gpu] = [gpu for gpu in host.quota(f"/dev/shm/gpuquota-user-{USERS['alice']}.ledger")["gpus"]
             if gpu["used_bytes"]]
    assert gpu["used_bytes"] == CONTEXT_BYTES + GIB


def test_a_client_made_by_root_is_charged_to_the_user_that_goes_on_with_it(host):
    host.write("/etc/gpuquota.conf", "[users]\nmemory = 16M\n[user root]\nmemory = none\n")
    host.preload()
    server = host.worker()
    server(f"c = rm.Client(); handle, _ = c.allocate(GIB); os.setuid({USERS['alice']})")
    assert server("[rm.status_of(c.allocate, 8 * MIB) for _ in range(3)]") == [0, 0, rm.NO_MEMORY]
    assert server("c.free(handle); rm.status_of(c.allocate, 8 * MIB)") == rm.NO_MEMORY


def test_dropping_root_changes_nothing_without_quotas_for_users(host):
    server = host.worker(*preloading("/stage/libgpuquota.so"), env={"GPUQUOTA_MEMORY": "2G"})
    server(f"cuda.start(); os.setuid({USERS['alice']})")
    assert server(FILL) == 2
