"""A reservation's unused memory is really held, and changes hands without loss."""

import os
import signal

import pytest
from harness import CONTEXT_BYTES, GIB, MIB, cuda, rm
from harness.machine import preloading
from harness.paths import CLI, LIBRARY
from harness.process import wait_until

# Takes all that is free, down to the last 2 MiB, and returns how much.
FILL = """
    def fill(client):
        taken, size = 0, 8 * GIB
        while size >= 2 * MIB:
            if rm.status_of(client.allocate, size) == 0:
                taken += size
            else:
                size //= 2
        return taken
    c = rm.Client()
    fill(c)
"""
# Keeps whatever it wins.
SNATCH = """
    import threading
    won, tries, stop = 0, 0, False
    def snatch():
        global won, tries
        while not stop:
            won += rm.status_of(c.allocate, 2 * MIB) == 0
            tries += 1
    thread = threading.Thread(target=snatch)
    thread.start()
"""


def card_reaches(machine, used, minor=0):
    wait_until(lambda: machine.used(minor) == used)


def fill_beside(machine, neighbour, reserved=4 * GIB):
    """First lets the reservation give up the small excess that it may have."""
    card_reaches(machine, reserved)
    neighbour(FILL)


def reserving(machine, size="4G", **settings):
    """Without `run`, so that the library alone holds the memory."""
    return machine.preloaded(RESERVE=size, **settings)


@pytest.mark.parametrize("driver", ["515", "530", "580"])
def test_used_and_held_memory_add_up_to_the_reservation(new_machine, driver):
    machine = new_machine("--driver", driver)
    job = reserving(machine)
    for step in "cuda.start()", "a = cuda.alloc(GIB)", "cuda.alloc(6 * MIB)", "cuda.free(a)", "cuda.reset()":
        job(step)
        card_reaches(machine, 4 * GIB)
    assert machine.used(1) == 0
    job.close()
    card_reaches(machine, 0)


def test_the_job_gets_its_memory_on_a_full_card_and_sees_it_as_free(machine):
    job, outsider = reserving(machine), machine.worker()
    job("cuda.start()")
    fill_beside(machine, outsider)
    rest = 4 * GIB - CONTEXT_BYTES
    assert job("cuda.memory_info()") == (rest, 4 * GIB)
    assert job("nvml.memory()['free']") == rest
    for size in rest, 300 * MIB, 2 * MIB, rest:
        job(f"cuda.free(cuda.alloc({size}))")
        assert outsider("fill(c)") == 0
    assert job(f"cuda.code_of(cuda.alloc, {rest + 2 * MIB})") == cuda.OUT_OF_MEMORY
    assert outsider("fill(c)") == 0


def test_a_later_process_makes_its_context_on_a_full_card(machine):
    first, second, outsider = reserving(machine), reserving(machine), machine.worker()
    first("cuda.start()")
    fill_beside(machine, outsider)
    second(f"cuda.start(); cuda.alloc({4 * GIB - 2 * CONTEXT_BYTES})")


def lose_to_an_outsider(machine, size):
    """A worker's memory is taken while the only other process of its reservation is stopped."""
    holder, worker, outsider = reserving(machine), reserving(machine), machine.worker()
    pid = holder("c = rm.Client(); c.allocate(2 * MIB); os.getpid()")
    worker(f"c = rm.Client(); c.allocate({size})")
    card_reaches(machine, 4 * GIB)
    os.kill(pid, signal.SIGSTOP)
    machine.kill(worker)
    fill_beside(machine, outsider, 4 * GIB - size)
    os.kill(pid, signal.SIGCONT)
    return holder, outsider


def test_a_context_can_be_made_on_a_full_card_after_part_of_the_reservation_was_lost(machine):
    lose_to_an_outsider(machine, GIB)
    for _ in range(5):
        later = reserving(machine)
        assert later("cuda.code_of(cuda.start)") == 0
        later.close()


def test_memory_above_the_reservation_is_available_but_not_promised(machine):
    job, outsider = reserving(machine, "1G", MEMORY="4G"), machine.worker()
    job("c = rm.Client(); handle, _ = c.allocate(3 * GIB)")
    card_reaches(machine, 3 * GIB)
    job("c.free(handle)")
    fill_beside(machine, outsider, GIB)
    assert job("[rm.status_of(c.allocate, size) for size in (2 * GIB, GIB, 2 * MIB)]") == [
        rm.NO_MEMORY, 0, rm.NO_MEMORY]


@pytest.mark.parametrize("way", ["c.free(handle)", "c.free(c.device)", "c.close()",
                                 "os.kill(os.getpid(), 9)"])
def test_a_neighbour_in_a_tight_loop_wins_nothing(machine, tmp_path, way):
    holder, neighbour = reserving(machine), machine.preloaded(LEDGER=tmp_path / "other.ledger")
    holder("c = rm.Client(); c.allocate(2 * MIB)")
    fill_beside(machine, neighbour)
    neighbour(SNATCH)
    for _ in range(5 if "kill" in way else 1):
        worker = reserving(machine)
        for _ in range(1 if "kill" in way else 40):
            worker("c = rm.Client(); handle, _ = c.allocate(4 * GIB - 2 * MIB)")
            worker.send(way)
            worker.process.wait() if "kill" in way else worker.receive()
    assert neighbour("stop = True; thread.join(); won, tries > 0") == (0, True)
    assert holder("rm.status_of(c.allocate, 4 * GIB - 2 * MIB)") == 0


@pytest.mark.parametrize("unusable", [0, 2 * MIB])
def test_a_killed_workers_memory_is_safe_while_every_other_process_is_stopped(machine, tmp_path, unusable):
    """A real card that is full reports 2 MiB as free, which a neighbour must not take to be spare."""
    holder, worker, outsider = reserving(machine), reserving(machine), machine.worker()
    neighbour = machine.preloaded(LEDGER=tmp_path / "other.ledger")
    pid = holder("c = rm.Client(); c.allocate(2 * MIB); os.getpid()")
    worker("c = rm.Client(); c.allocate(3 * GIB)")
    card_reaches(machine, 4 * GIB)
    outsider(f"c = rm.Client(); {unusable} and c.allocate({unusable})")
    neighbour(FILL)
    outsider("c.close()")
    full = machine.used()
    os.kill(pid, signal.SIGSTOP)
    machine.kill(worker)
    card_reaches(machine, full - 3 * GIB)
    assert neighbour("fill(c)") == 0
    os.kill(pid, signal.SIGCONT)
    card_reaches(machine, full)


def test_a_process_gets_its_memory_while_the_one_that_held_it_is_stopped(machine):
    holder, worker, outsider = reserving(machine), reserving(machine), machine.worker()
    pid = holder("c = rm.Client(); c.allocate(2 * MIB); os.getpid()")
    worker("c = rm.Client(); c.allocate(2 * MIB)")
    fill_beside(machine, outsider)
    os.kill(pid, signal.SIGSTOP)
    assert worker("rm.status_of(c.allocate, 3 * GIB)") == 0
    os.kill(pid, signal.SIGKILL)
    holder.process.wait()
    assert worker("rm.status_of(c.allocate, GIB - 2 * MIB)") == 0


def test_lost_memory_is_taken_back_as_soon_as_there_is_room(machine):
    holder, outsider = lose_to_an_outsider(machine, 3 * GIB)
    assert holder("rm.status_of(c.allocate, 2 * GIB)") == rm.NO_MEMORY
    outsider("c.close()")
    card_reaches(machine, 4 * GIB)


def test_without_room_a_job_goes_on_with_a_warning_and_reserves_later(machine):
    job, outsider = reserving(machine), machine.worker()
    outsider("c = rm.Client(); c.allocate(14 * GIB)")
    job("cuda.start()")
    [line] = job.stderr()
    assert "cannot reserve 4" in line and "goes on without the reservation" in line
    assert machine.used() == 14 * GIB + CONTEXT_BYTES
    outsider("c.close()")
    card_reaches(machine, 4 * GIB)


def test_thousands_of_small_frees_on_a_full_card_lose_nothing(machine):
    job, outsider = reserving(machine), machine.worker()
    job("c = rm.Client(); held = [c.allocate(2 * MIB)[0]]")
    fill_beside(machine, outsider)
    job("held += [c.allocate(2 * MIB)[0] for _ in range(2047)]\nfor handle in held: c.free(handle)")
    assert outsider("fill(c)") == 0
    assert job("rm.status_of(c.allocate, 4 * GIB)") == 0


def test_a_forked_child_that_uses_no_gpu_holds_nothing(machine):
    job = reserving(machine)
    child = job("""
        c = rm.Client(); c.allocate(2 * MIB); c.close()
        reader, writer = os.pipe()
        pid = os.fork()
        if not pid:
            os.closerange(0, 3); os.write(writer, b"x"); time.sleep(100); os._exit(0)
        os.read(reader, 1)
        pid""")
    machine.kill(job)
    card_reaches(machine, 0)
    os.kill(child, signal.SIGKILL)


def test_a_program_that_closes_every_descriptor_reserves_again(machine):
    job = reserving(machine)
    job("c = rm.Client(); c.allocate(GIB); os.closerange(c.fd, 1024)")
    job("files = [open('/dev/null') for _ in range(9)]")
    job("c = rm.Client(); c.allocate(2 * MIB)")
    card_reaches(machine, 4 * GIB)
    assert job("[file.read() for file in files]") == [""] * 9


def test_a_job_that_cannot_see_the_node_directory_still_holds_its_memory(machine, tmp_path):
    job = reserving(machine, NODE_DIR=tmp_path / "absent" / "node")
    job("cuda.start()")
    card_reaches(machine, 4 * GIB)


def test_a_mig_instance_holds_its_own_memory(new_machine):
    machine = new_machine("--mig", "0=4G,8G")
    job = reserving(machine, "2G")
    job(f"os.environ['CUDA_VISIBLE_DEVICES'] = {machine.gpu()['mig'][1]['uuid']!r}; cuda.start()")
    wait_until(lambda: [instance["used"] for instance in machine.gpu()["mig"]] == [0, 2 * GIB])


def test_it_works_under_hami(machine, tmp_path):
    job = machine.worker("env", "CUDA_DEVICE_MEMORY_LIMIT_0=3000m", "GPUQUOTA_RESERVE=2G",
                         f"CUDA_DEVICE_MEMORY_SHARED_CACHE={tmp_path}/pod.cache", *preloading(LIBRARY))
    assert job("cuda.start(); cuda.memory_info()[1]") == 3000 * MIB
    card_reaches(machine, 2 * GIB)


@pytest.mark.parametrize("size", ["2G", "100%"])
def test_a_pod_can_reserve_its_whole_limit(machine, tmp_path, size):
    job = machine.worker("env", "CUDA_DEVICE_MEMORY_LIMIT_0=2g", f"GPUQUOTA_RESERVE={size}",
                         f"CUDA_DEVICE_MEMORY_SHARED_CACHE={tmp_path}/pod.cache", *preloading(LIBRARY))
    job("c = rm.Client(); c.allocate(GIB)")
    assert job.stderr() == []
    card_reaches(machine, 2 * GIB)


def inside(machine, outer_flags, inner_flags, name):
    inner = [CLI, "run", "--name", name, *inner_flags, "--"]
    return machine.job(name="outer", flags=outer_flags, inside=inner)


def test_a_reservation_counts_against_the_limit_around_it(machine):
    inner = inside(machine, ["--memory", "4G"], ["--reserve", "0=3G"], "inner")
    inner("c = rm.Client(); c.allocate(GIB)")
    sibling = machine.job("4G", name="outer")
    assert sibling("c = rm.Client(); c.heap_info()[1]") == GIB
    assert sibling("[rm.status_of(c.allocate, GIB) for _ in range(2)]") == [0, rm.NO_MEMORY]
    assert inner("rm.status_of(c.allocate, 2 * GIB)") == 0


def test_a_reservation_draws_on_the_one_around_it(machine):
    outer, outsider = machine.job(name="outer", flags=["--reserve", "0=4G"]), machine.worker()
    outer("None")
    fill_beside(machine, outsider)
    full = machine.used()
    inner = inside(machine, [], ["--reserve", "0=3G"], "inner")
    inner("c = rm.Client(); c.free(c.allocate(3 * GIB)[0])")
    card_reaches(machine, full)
    wait_until(lambda: machine.account("outer")["held_bytes"] == 4 * GIB)  # with the inner one's
    assert outer("c = rm.Client(); c.heap_info()[1]") == GIB
    inner.close()
    wait_until(lambda: outer("c.heap_info()[1]") == 4 * GIB, "the inner job's keeper to end")
    card_reaches(machine, full)
    assert outer("rm.status_of(c.allocate, 4 * GIB)") == 0
