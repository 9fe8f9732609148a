"""Every way of taking and giving back video memory, checked against the simulated driver."""

import pytest
from harness import CONTEXT_BYTES, GIB, KIB, MIB, cuda, rm
from harness.machine import REPL
from harness.paths import CLI

GENERATIONS = ["515", "520", "525", "530", "535", "545", "550", "560", "570", "580", "590", "595", "615"]
WRAPPED = pytest.mark.parametrize("wrapped", [False, True], ids=["plain", "wrapped"])


@WRAPPED
@pytest.mark.parametrize("driver", GENERATIONS)
def test_every_request_form_is_counted_refused_and_refunded(new_machine, driver, wrapped):
    machine = new_machine("--driver", driver)
    job = machine.job("64M")
    job(f"c = rm.Client(wrapped={wrapped})")
    for way in job("rm.ways()"):
        sizes = job(f"""
            held = [c.allocate(4325376, {way!r}), c.allocate(8192, {way!r}, c.subdevice, handle=0),
                    c.allocate(8192, {way!r}, attr=rm.SMALL_PAGES)]
            [size for _, size in held]""")
        assert sizes == [6 * MIB, 64 * KIB, 8 * KIB]
        assert machine.agreed() == sum(sizes)
        assert job(f"rm.status_of(c.allocate, 58 * MIB, {way!r})") == rm.NO_MEMORY
        job("for (handle, _), how in zip(held, ['free', 'heap', 'free']): c.free(handle, how)")
        assert job("c.heap_info()[:2]") == (64 * MIB, 64 * MIB)
        job(f"c.free(c.allocate(64 * MIB, {way!r})[0])")
    assert machine.agreed() == 0
    assert machine.gpu()["peak"] == machine.account()["peak_bytes"] == 64 * MIB


ROUTES = {
    "plain": ("cuda.alloc(size)", "cuda.free(taken)"),
    "odd": ("cuda.alloc(size + 1)", "cuda.free(taken)"),
    "pitched": ("cuda.alloc_pitched(10001, size // 10001)", "cuda.free(taken)"),
    "vmm": ("cuda.vmm_create(size)", "cuda.vmm_release(taken)"),
    "async": ("cuda.alloc_async(size)", "cuda.free_async(taken); cuda.synchronize()"),
}


@pytest.mark.parametrize("driver", ["515", "525", "535", "550", "595"])
def test_cuda_routes(new_machine, driver):
    machine = new_machine("--driver", driver)
    job = machine.job("2G")
    job("cuda.start()")
    for take, give_back in ROUTES.values():
        job(f"take = lambda size: {take}; taken = take(GIB)")
        assert machine.agreed() >= CONTEXT_BYTES + GIB
        assert job("cuda.code_of(take, 4 * GIB)") == cuda.OUT_OF_MEMORY
        job(f"{give_back}; taken = take(64 * MIB); {give_back}")
        assert machine.agreed() == CONTEXT_BYTES
    assert machine.gpu()["peak"] <= 2 * GIB
    job("cuda.reset()")
    assert machine.agreed() == 0


def test_contexts_are_counted_apart_from_data(machine):
    job = machine.job("2G")
    job("contexts = [cuda.create_context() for _ in range(3)]; cuda.alloc(64 * MIB)")
    assert job("cuda.code_of(cuda.create_context)") == cuda.OUT_OF_MEMORY
    account = machine.account()
    assert (account["context_bytes"], account["data_bytes"]) == (3 * CONTEXT_BYTES, 64 * MIB)
    job("cuda.destroy_context(contexts[2])")
    assert machine.agreed() == 2 * CONTEXT_BYTES


def test_memory_released_while_mapped_stays_charged_through_sleep_and_wake(machine):
    job = machine.job("2G")
    job("cuda.start()")
    for _ in range(2):
        job("handle = cuda.vmm_create(GIB); address = cuda.vmm_map(handle, GIB); cuda.vmm_release(handle)")
        assert machine.agreed() == CONTEXT_BYTES + GIB
        assert job("cuda.code_of(cuda.vmm_create, GIB)") == cuda.OUT_OF_MEMORY
        job("cuda.vmm_unmap(address, GIB)")
        assert machine.agreed() == CONTEXT_BYTES


def test_what_takes_no_video_memory_is_not_charged(machine):
    job = machine.job("2M")
    job("""
        c = rm.Client(); c.register()
        c.allocate(GIB, class_id=rm.SYSTEM_MEMORY, attr=rm.IN_HOST_MEMORY)
        c.allocate(GIB, "heap", attr=rm.IN_HOST_MEMORY)
        c.allocate(GIB, "heap", flags=rm.FLAG_VIRTUAL)
        c.alloc_memory(rm.VIDEO_MEMORY)
        c.allocate(2 * MIB)""")
    assert machine.agreed() == 2 * MIB


@WRAPPED
@pytest.mark.parametrize("parent, left", [("c.subdevice", 6), ("c.device", 4), ("c.handle", 4)])
def test_a_parent_takes_its_children_along(machine, parent, left, wrapped):
    job = machine.job("16M")
    job(f"""
        other, c = rm.Client(), rm.Client(wrapped={wrapped})
        other.allocate(4 * MIB); c.allocate(2 * MIB); c.allocate(8 * MIB, parent=c.subdevice)
        c.free({parent})""")
    assert machine.agreed() == left * MIB


def test_requests_that_the_driver_rejects_change_nothing(machine):
    code = """
        c = rm.Client(); handle, _ = c.allocate(2 * MIB)
        def errno_of(*arguments):
            try: rm.ioctl(*arguments)
            except OSError as error: return error.errno
        [rm.status_of(c.allocate, MIB, handle=handle), rm.status_of(c.allocate, MIB, parent=0x999),
         rm.status_of(c.allocate, 0), rm.status_of(c.free, 0x999), rm.status_of(c.allocate, 2**64 - 1),
         rm.status_of(c.alloc, c.device, rm.VIDEO_MEMORY),
         rm.status_of(c.control, c.subdevice, 0x20801303, None, 1028),
         errno_of(c.fd, rm.ALLOC, None, 48), errno_of(c.fd, rm.ALLOC, rm.block(44)),
         errno_of(c.fd, rm.TRANSFER, rm.block(16, "IIQ", rm.ALLOC, 48, 0)),
         errno_of(os.open("/dev/null", os.O_RDWR), rm.FREE, rm.block(16, "III", c.handle, 0, handle))]"""
    answers = machine.job("1G")(code)
    assert machine.agreed() == 2 * MIB
    assert all(answers) and answers == machine.worker()(code)


def test_a_failure_of_the_driver_is_not_a_refusal(machine):
    job = machine.job("1G")
    job("c = rm.Client()")
    machine.fail_next(1)
    assert job("rm.status_of(c.allocate, GIB), rm.status_of(c.allocate, GIB)") == (rm.NO_MEMORY, 0)
    account = machine.account()
    assert (account["driver_failures"], account["refusals"], job.stderr()) == (1, 0, [])


def test_closing_the_control_file_refunds_at_its_last_reference(machine):
    job = machine.job("8M")
    job("other, c = rm.Client(), rm.Client(); c.allocate(8 * MIB); copy = os.dup(c.fd); c.close()")
    assert machine.agreed() == 8 * MIB
    assert job("rm.status_of(other.allocate, MIB)") == rm.NO_MEMORY
    job("os.close(copy)")
    assert machine.agreed() == 0
    job("other.allocate(8 * MIB); c = rm.Client()")
    assert machine.agreed() == 8 * MIB


def test_a_process_whose_main_thread_has_ended_is_still_refunded(machine):
    job = machine.job("8M")
    job("""
        import ctypes, threading, harness.repl
        def carry_on():
            while open("/proc/self/stat").read().rsplit(")")[-1].split()[0] != "Z": time.sleep(0.01)
            os.write(1, b"@{}\\n")
            harness.repl.main(); os._exit(0)
        threading.Thread(target=carry_on).start(); ctypes.CDLL(None).pthread_exit(None)""")
    job("c = rm.Client(); c.allocate(8 * MIB); c.close()")
    assert machine.count() == machine.used() == 0


def test_clients_that_come_and_go_do_not_use_up_the_slots(machine):
    machine.job("2M")("for _ in range(1200): c = rm.Client(); c.allocate(2 * MIB); c.close()")
    assert machine.agreed() == 0


def test_a_program_that_closes_every_descriptor_stays_limited(machine):
    job = machine.job("8M")
    job("rm.Client().allocate(8 * MIB); os.closerange(3, 1024); c = rm.Client(); c.allocate(6 * MIB)")
    assert job("rm.status_of(c.allocate, 4 * MIB)") == rm.NO_MEMORY
    assert machine.agreed() == 6 * MIB


IN_A_CHILD = """
    def in_a_child(action):
        '''Leaves the child alive, and returns its PID and the action's status.'''
        reader, writer = os.pipe()
        pid = os.fork()
        if not pid:
            try:
                os.write(writer, b"%d" % rm.status_of(action))
                time.sleep(100)
            finally:
                os._exit(0)
        os.close(writer)
        return pid, int(os.read(reader, 10))
    def end(pid):
        os.kill(pid, 9); os.waitpid(pid, 0)
"""


def test_a_forked_child_shares_the_quota_and_is_refunded_alone(machine):
    job = machine.job("8M")
    job(IN_A_CHILD)
    job("c = rm.Client(); c.allocate(4 * MIB); first, _ = in_a_child(lambda: rm.Client().allocate(4 * MIB))")
    assert job("second, status = in_a_child(lambda: rm.Client().allocate(MIB)); status") == rm.NO_MEMORY
    assert machine.holders() == machine.figures()
    job("end(first); end(second)")
    assert machine.agreed() == 4 * MIB


def test_a_forked_child_works_on_its_parents_client(machine):
    job = machine.job("16M")
    job(IN_A_CHILD)
    job("c = rm.Client(); handle, _ = c.allocate(8 * MIB); end(in_a_child(lambda: c.free(handle))[0])")
    assert machine.agreed() == 0
    job("end(in_a_child(lambda: c.allocate(4 * MIB, handle=0))[0])")
    assert machine.agreed() == 4 * MIB
    job("c.close()")
    assert machine.agreed() == 0


@pytest.mark.parametrize("first", ["child", "parent"])
def test_memory_that_both_a_forked_child_and_its_parent_free_is_refunded_once(machine, first):
    job = machine.job("64M")
    job(IN_A_CHILD)
    job("c = rm.Client(); c.allocate(16 * MIB); handle, _ = c.allocate(8 * MIB, parent=c.subdevice)")
    if first == "child":
        job("end(in_a_child(lambda: c.free(handle))[0]); c.free(c.subdevice)")
    else:
        job("""
            reader, writer = os.pipe()
            pid = os.fork()
            if not pid:
                os.read(reader, 1); os._exit(rm.status_of(c.free, c.subdevice))
            c.free(handle); c.allocate(2 * MIB); os.write(writer, b"x")
            assert os.waitpid(pid, 0)[1] == 0""")
    assert machine.agreed() == (16 if first == "child" else 18) * MIB


def test_a_dead_parents_memory_stays_charged_while_its_descriptor_lives(machine):
    job, receiver = machine.job("8M"), machine.job("8M")
    job("c = rm.Client(); c.allocate(8 * MIB); fd = c.fd")
    machine.pass_fd(job, receiver)
    machine.kill(job)
    assert receiver("c = rm.Client(); rm.status_of(c.allocate, MIB)") == rm.NO_MEMORY
    assert machine.count() == machine.used() == 8 * MIB
    assert receiver("os.close(fd); rm.status_of(c.allocate, 8 * MIB)") == 0


@pytest.mark.parametrize("inherited", [False, True])
def test_exec_keeps_the_quota_and_what_the_driver_keeps(machine, inherited):
    job = machine.job("8M")
    job(f"c = rm.Client(); c.allocate(6 * MIB); os.set_inheritable(c.fd, {inherited})")
    job(f"os.write(1, b'@{{}}\\n'); os.execv({REPL[0]!r}, {REPL})")
    assert job("c = rm.Client(); rm.status_of(c.allocate, 4 * MIB)") == (rm.NO_MEMORY if inherited else 0)
    assert machine.agreed() == (6 if inherited else 4) * MIB


def test_a_newer_driver_is_served_with_one_warning(new_machine):
    machine = new_machine("--driver", "620")
    job = machine.job("1G")
    job("cuda.start(); rm.Client().allocate(2 * MIB)")
    [line] = job.stderr()
    assert "warning" in line and "620" in line
    assert job("cuda.code_of(cuda.alloc, GIB)") == cuda.OUT_OF_MEMORY
    assert machine.agreed() == CONTEXT_BYTES + 2 * MIB


@pytest.mark.parametrize("policy", ["fail", "allow"])
@pytest.mark.parametrize("driver", ["620.10", "580.999"])
def test_a_driver_that_cannot_be_read_is_never_silently_unlimited(new_machine, driver, policy):
    machine = new_machine("--driver", driver, "--grow-alloc", "8")
    job = machine.job("1G", env={"GPUQUOTA_ON_ERROR": policy})
    started = [job("cuda.code_of(cuda.start)") == 0 for _ in range(2)]
    assert started == [policy == "allow"] * 2
    assert machine.used() == (CONTEXT_BYTES if policy == "allow" else 0)
    job.finish()
    [line] = job.stderr()
    assert f"driver {driver[:3]}" in line and ("warning" in line) == (policy == "allow")


def test_each_of_sixteen_gpus_has_its_own_limit(new_machine):
    machine = new_machine("--gpus", "16")
    job = machine.job(*(f"{gpu}={2 * gpu + 2}M" for gpu in range(16)))
    assert job("""
        clients = [rm.Client(gpu) for gpu in range(16)]
        {(rm.status_of(c.allocate, (2 * gpu + 2) * MIB), rm.status_of(c.allocate, 1))
         for gpu, c in enumerate(clients)}""") == {(0, rm.NO_MEMORY)}
    ours = {gpu["uuid"]: gpu["used_bytes"] for gpu in machine.quota()["gpus"]}
    assert ours == {gpu["uuid"]: gpu["used"] for gpu in machine.state()["gpus"]}


def test_an_inner_quota_is_charged_to_both_and_rolled_back(machine):
    sibling = machine.job("16M", name="outer")
    sibling("c = rm.Client(); c.allocate(10 * MIB)")
    inner = machine.job("8M", name="inner", before=[CLI, "run", "--name", "outer", "--"])
    inner("c = rm.Client(); c.allocate(4 * MIB)")
    assert inner("c.heap_info()[:2]") == (8 * MIB, 2 * MIB)
    assert inner("rm.status_of(c.allocate, 4 * MIB)") == rm.NO_MEMORY
    assert "quota outer" in inner.stderr()[0]
    assert (machine.count("inner"), machine.agreed("outer")) == (4 * MIB, 14 * MIB)
    sibling.finish()
    assert inner("rm.status_of(c.allocate, 6 * MIB), rm.status_of(c.allocate, 4 * MIB)") == (rm.NO_MEMORY, 0)
    assert machine.quota("inner")["parent"] == "outer"


def test_quotas_nest_four_deep_and_a_larger_inner_one_lifts_nothing(machine):
    def runs(*sizes):
        return [word for size in sizes for word in (CLI, "run", "--memory", size, "--")]
    assert machine.worker(*runs("1G", "50%", "4G", "50%"))("rm.Client().heap_info()[0]") == 256 * MIB
    result = machine.run(*runs(*["1G"] * 5), "echo", "ran")
    assert (result.returncode, result.stdout) == (125, "") and "4 deep" in result.stderr


def test_the_peak_is_exact_and_leaves_out_refusals_and_the_dead(machine):
    first, second = machine.job("1G"), machine.job("1G")
    second("c = rm.Client(); c.allocate(2 * MIB)")
    first("c = rm.Client(); c.free(c.allocate(600 * MIB)[0]); c.allocate(400 * MIB)")
    assert first("rm.status_of(c.allocate, GIB)") == rm.NO_MEMORY
    machine.kill(first)
    second("c.allocate(500 * MIB)")
    assert machine.account()["peak_bytes"] == machine.gpu()["peak"] == 602 * MIB
    machine.kill(second)
    assert (machine.agreed(), machine.account()["peak_bytes"]) == (0, 602 * MIB)


def test_racing_processes_fill_the_quota_exactly_and_inherit_from_the_dead(machine):
    jobs = [machine.job("1G") for _ in range(4)]
    for job in jobs:
        job("c = rm.Client(); c.allocate(2 * MIB)")
    fill = "while not rm.status_of(c.allocate, 2 * MIB): pass"
    for _ in range(2):
        for job in jobs:
            job.send(fill)
        for job in jobs:
            job.receive()
        assert machine.agreed() == machine.gpu()["peak"] == GIB
        machine.kill(jobs.pop())


def test_of_two_requests_that_fit_only_alone_exactly_one_wins(machine):
    jobs = [machine.job("1G") for _ in range(2)]
    for job in jobs:
        job("c = rm.Client()")
    for _ in range(200):
        for job in jobs:
            job.send("rm.status_of(c.allocate, 600 * MIB, handle=7)")
        statuses = [job.receive() for job in jobs]
        assert sorted(statuses) == [0, rm.NO_MEMORY]
        jobs[statuses.index(0)]("c.free(7)")


def test_threads_and_kills_at_any_moment_leave_the_count_exact(machine):
    job = machine.job("64M")
    job("""
        import random, threading
        def churn(rounds, publish):
            c = rm.Client()
            for _ in range(rounds):
                if not rm.status_of(c.allocate, 16 * MIB, handle=7):
                    publish(c); c.free(7)
        kept = rm.Client(); kept.allocate(2 * MIB)
        threads = [threading.Thread(target=churn, args=[500, lambda c: c.share(7)]) for _ in range(4)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        for _ in range(60):
            pid = os.fork()
            if not pid:
                try: churn(10**6, lambda c: os.close(c.export([7])))
                finally: os._exit(1)
            time.sleep(random.uniform(0.002, 0.01)); os.kill(pid, 9); os.waitpid(pid, 0)
        kept.allocate(62 * MIB)""")
    assert machine.agreed() == machine.gpu()["peak"] == 64 * MIB


def test_a_refusal_prints_one_line_per_process_and_all_are_counted(machine):
    job = machine.job("1=1G", "2G")
    job(IN_A_CHILD)
    job("c = rm.Client(1); c.allocate(768 * MIB)\nfor _ in range(50): rm.status_of(c.allocate, 512 * MIB)")
    [line] = job.stderr()
    assert all(part in line for part in ("GPU 1", "1 GiB", "768 MiB", "512 MiB"))
    assert machine.account(index=1)["refusals"] == 50
    job("end(in_a_child(lambda: rm.Client(1).allocate(GIB))[0])")
    assert len(job.stderr()) == 2


def test_a_refusal_survives_a_closed_stderr_and_keeps_errno(machine):
    assert machine.job("2M")("""
        import ctypes, signal
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        reader, writer = os.pipe(); os.dup2(writer, 2); os.close(reader)
        c = rm.Client(); ctypes.set_errno(77)
        rm.status_of(c.allocate, GIB), ctypes.get_errno()""") == (rm.NO_MEMORY, 77)


def test_a_quota_smaller_than_a_context_fails_cleanly_and_says_why(machine):
    job = machine.job("256M")
    assert job("cuda.code_of(cuda.start)") == cuda.OUT_OF_MEMORY
    assert "too small for this process's CUDA context" in job.stderr()[0]
    assert machine.agreed() == 0
