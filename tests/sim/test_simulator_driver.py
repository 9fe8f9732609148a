"""The simulated kernel driver: layouts, rounding, lifetimes and errors."""

import errno
import os

import pytest
from harness import GIB, KIB, MIB, rm
from harness.machine import Machine

DRIVERS = ["515.43.04", "515", "520", "525", "530", "535", "545", "550", "560", "570", "580", "595", "700"]


@pytest.mark.parametrize("driver", DRIVERS)
def test_every_way_to_allocate_free_and_ask(tmp_path, driver):
    with Machine(tmp_path, "--driver", driver) as machine:
        worker = machine.worker()
        count = worker("""
            clients = [rm.Client(1), rm.Client(1, wrapped=True)]
            held = [(c, *c.allocate(3 * MIB, way, handle=h))
                    for c in clients for way in rm.ways() for h in (None, 0)]
            c = clients[1]
            len(held)
        """)
        gpu = machine.gpu(1)
        free = gpu["heap_size"] - count * 4 * MIB
        assert count == (24 if driver < "530" else 20)
        assert worker("{size for _, _, size in held}") == {4 * MIB}
        assert machine.figures(1) == {worker.process.pid: count * 4 * MIB}
        assert worker("c.pid_info(os.getpid())") == (count * 4 * MIB, 0, 0)
        for version in 1, 2:
            assert worker(f"c.fb_info(rm.RAM_SIZE, rm.HEAP_FREE, version={version})") == [16 * GIB, free]
        assert worker("c.heap_info()") == (gpu["heap_size"], free, free)
        assert worker("c.uuid(), c.samples()") == (gpu["uuid"], [])
        assert worker("{rm.status_of(c.allocate, 16 * GIB, way) for way in rm.ways()}") == {rm.NO_MEMORY}
        worker("for i, (c, h, _) in enumerate(held): c.free(h, 'heap' if i % 3 else 'free')")
        assert (machine.used(1), machine.gpu(1)["peak"], machine.gpu(0)["peak"]) == (0, count * 4 * MIB, 0)
        assert worker("cuda.start(); nvml.memory()['used']") == 518 * MIB


@pytest.mark.parametrize("asked, attr, reported, used", [
    (4325376, 0, 6 * MIB, 6 * MIB), (1, 0, 64 * KIB, 64 * KIB), (5000, rm.SMALL_PAGES, 8 * KIB, 64 * KIB),
    (2 * MIB + 1, rm.BIG_PAGES, 2112 * KIB, 2112 * KIB), (1, rm.HUGE_PAGES, 2 * MIB, 2 * MIB)])
def test_rounding(machine, asked, attr, reported, used):
    assert machine.worker()(f"rm.Client().allocate({asked}, attr={attr})[1]") == reported
    assert machine.used() == used


def test_what_takes_no_video_memory(machine):
    assert machine.worker()("""
        c = rm.Client()
        c.register()
        c.allocate(GIB, class_id=rm.SYSTEM_MEMORY)
        c.allocate(GIB, class_id=rm.VIRTUAL_MEMORY)
        c.allocate(GIB, "heap", flags=rm.FLAG_VIRTUAL)
        c.allocate(GIB, "heap", attr=rm.IN_HOST_MEMORY)
        c.alloc_object(c.device, 0x90F1)
        c.alloc_memory(rm.VIDEO_MEMORY)[1]
    """) == 16 * GIB - 1
    assert machine.gpu()["peak"] == 0


@pytest.mark.parametrize("parent, left", [("subdevice", 2 * MIB), ("device", 0), ("handle", 0)])
def test_parents_take_their_children(machine, parent, left):
    worker = machine.worker()
    worker(f"c = rm.Client(); c.allocate(2 * MIB); c.allocate(GIB, parent=c.subdevice); c.free(c.{parent})")
    assert machine.used() == left


@pytest.mark.parametrize("keep, drop", [
    ("kept = os.dup(c.fd)", "os.close(kept)"),
    ("c.register(); kept = os.dup(c.device_fds[0])", "os.close(kept)"),
    ("kept = c.export_one(h)", "os.close(kept)"),
    ("other = rm.Client(); kept = other.export([other.dup(c.handle, h)], other.create_export(1))\n"
     "other.free(0x1002)", "other.export([0], kept)"),
    ("import socket; a, b = socket.socketpair(); socket.send_fds(a, [b'x'], [c.fd])",
     "os.close(socket.recv_fds(b, 1, 1)[1][0])"),
    ("r, w = os.pipe()\nif not os.fork(): os.read(r, 1); os._exit(0)", "os.write(w, b'x'); os.wait()"),
], ids=["dup", "registered", "export", "export-slot", "in-flight", "fork"])
def test_memory_lives_to_the_last_reference(machine, keep, drop):
    worker = machine.worker()
    worker(f"c = rm.Client(); h, _ = c.allocate(GIB)\n{keep}\nc.close()")
    assert machine.used() == GIB
    worker(drop)
    assert machine.used() == 0


@pytest.mark.parametrize("inheritable", [False, True])
def test_exec_ends_a_client_unless_its_descriptor_is_inherited(machine, inheritable):
    worker = machine.worker()
    worker(f"""
        c = rm.Client(); c.allocate(GIB); os.set_inheritable(c.fd, {inheritable})
        os.execlp("sh", "sh", "-c", "echo @{{}}; read line")
    """)
    assert machine.used() == GIB * inheritable


def test_the_dead_do_not_raise_the_peak(machine):
    first, second = machine.worker(), machine.worker()
    second("c = rm.Client()")
    first("rm.Client().allocate(2 * GIB)")
    first.kill()
    second("c.allocate(GIB)")
    assert machine.gpu()["peak"] == 2 * GIB
    machine.reset_peak()
    assert machine.gpu()["peak"] == GIB


def test_ownership_and_tags_follow_a_duplicate(machine):
    owner, other = machine.worker(), machine.worker()
    name = owner("c = rm.Client(); h, _ = c.allocate(GIB); c.set_tag(h, 77); c.handle, h")
    assert other(f"c = rm.Client(); rm.status_of(c.dup, *{name})") == rm.NO_PERMISSION
    owner("c.share(h)")
    assert other(f"h = c.dup(*{name}); c.get_tag(h), c.surface_size(h)") == (77, GIB)
    assert [w("c.pid_info(os.getpid())") for w in (owner, other)] == [(0, GIB, 0), (0, 0, GIB)]
    owner.kill()
    assert other("c.pid_info(os.getpid())") == (GIB, 0, 0)


@pytest.mark.parametrize("export, import_", [("c.export([h])", "c.import_(fd)[0]"),
                                             ("c.export_one(h)", "c.import_one(fd)")])
def test_memory_held_by_a_descriptor_is_in_no_figure(machine, export, import_):
    owner, other = machine.worker(), machine.worker()
    for worker, end in zip((owner, other), machine.sockets):
        worker(f"import socket; c = rm.Client(); s = socket.socket(fileno={end.fileno()})")
    owner(f"h, _ = c.allocate(GIB); c.set_tag(h, 5); socket.send_fds(s, [b'x'], [{export}])")
    owner.kill()
    assert other(f"fd, = socket.recv_fds(s, 1, 1)[1]; c.get_tag({import_}), c.export_instance(fd)") == (
        5, machine.gpu()["device_instance"])
    assert (machine.used(), machine.figures()) == (GIB, {other.process.pid: 0})
    other("os.close(fd)")
    assert machine.figures() == {other.process.pid: GIB}


def test_a_lock_on_one_open_is_seen_through_another(machine):
    assert machine.worker()("""
        import fcntl, stat, struct
        def lock(fd, command, kind):
            return rm.field(fcntl.fcntl(fd, command, struct.pack("hhqqq", kind, 0, 1 << 40, 1, 0)), 0, "h")
        one, two = rm.open_control(), rm.open_control()
        lock(one, fcntl.F_OFD_SETLK, fcntl.F_RDLCK)
        seen = lock(two, fcntl.F_OFD_GETLK, fcntl.F_WRLCK) == fcntl.F_RDLCK
        os.close(one)
        gone = lock(two, fcntl.F_OFD_GETLK, fcntl.F_WRLCK) == fcntl.F_UNLCK
        seen, gone, stat.S_ISCHR(os.fstat(two).st_mode), os.stat("/dev/nvidiactl").st_rdev
    """) == (True, True, True, os.makedev(195, 255))


def test_bad_requests_get_the_drivers_errors(machine):
    worker = machine.worker()
    worker("""
        c = rm.Client()
        def errno_of(*arguments, **keywords):
            try:
                rm.ioctl(*arguments, **keywords)
            except OSError as error:
                return error.errno
    """)
    for request, error in [("c.fd, rm.ALLOC, None, 48", errno.EFAULT),
                           ("c.fd, rm.FREE, rm.block(20)", errno.EINVAL),
                           ("c.fd, rm.ALLOC, rm.block(40)", errno.EINVAL),
                           ("c.fd, 0x7F, rm.block(8)", errno.EINVAL),
                           ("c.fd, rm.FREE, None, 16, wrapped=True", errno.EFAULT),
                           ("c.fd, rm.CARD_INFO, rm.block(72)", errno.EINVAL),
                           ("c.fd, rm.ALLOC_MEMORY, rm.block(56)", errno.EINVAL),
                           ("os.pipe()[0], rm.FREE, rm.block(16)", errno.ENOTTY)]:
        assert worker(f"errno_of({request})") == error, request
    for request, status in [("c.alloc, c.device, rm.VIDEO_MEMORY", rm.INVALID_ARGUMENT),
                            ("c.allocate, 0", rm.INVALID_ARGUMENT), ("c.allocate, 2**64 - 1", rm.NO_MEMORY),
                            ("c.free, 0xBAD", rm.NOT_FOUND),
                            ("c.control, c.subdevice, 0x20801303, None, 1028", rm.INVALID_ARGUMENT),
                            ("c.control, c.subdevice, 0x20801303, rm.block(436)", rm.WRONG_PARAMS),
                            ("c.control, c.subdevice, 0x20801301, rm.block(16, 'I', 1)", rm.INVALID_ARGUMENT),
                            ("c.alloc, c.handle, rm.DEVICE", rm.NO_PERMISSION)]:
        assert worker(f"rm.status_of({request})") == status, request
    assert worker("c.fd = rm.open_control(); rm.status_of(c.allocate, MIB)") == rm.INVALID_CLIENT


@pytest.mark.parametrize("driver, answer", [("525.60.13", b""), ("530.41.03", b"530.41.03")])
def test_version_query(tmp_path, driver, answer):
    with Machine(tmp_path, "--driver", driver) as machine:
        assert f"  {driver}  " in machine.run("cat", "/proc/driver/nvidia/version").stdout
        assert machine.worker()("""
            request = rm.block(72, "I", ord("2"))
            rm.ioctl(rm.open_control(), rm.CHECK_VERSION, request)
            request.raw[8:].rstrip(bytes(1))
        """) == answer


def test_a_grown_alloc_request(tmp_path):
    with Machine(tmp_path, "--driver", "700", "--grow-alloc", "8") as machine:
        worker = machine.worker()
        assert worker("rm.status_of(rm.Client(growth=8).allocate, 20 * GIB)") == rm.NO_MEMORY
        assert worker("cuda.code_of(cuda.start)") == 0
        with pytest.raises(Exception, match="Invalid argument"):
            worker("rm.Client()")


def test_cgroup_limit(tmp_path):
    with Machine(tmp_path, "--driver", "615", "--cgroup-limit", "1G") as machine:
        worker = machine.worker()
        worker("c = rm.Client(); h, _ = c.allocate(GIB)")
        assert worker("rm.status_of(c.allocate, 1)") == rm.OVER_CGROUP_LIMIT
        assert worker("c.free(h); rm.status_of(c.allocate, 1)") == 0


def test_planned_failures(machine):
    machine.fail_next(2)
    statuses = machine.worker()("c = rm.Client(); [rm.status_of(c.allocate, MIB) for _ in range(3)]")
    assert statuses == [rm.NO_MEMORY, rm.NO_MEMORY, 0]


def test_mig_instances_have_heaps_of_their_own(tmp_path):
    with Machine(tmp_path, "--mig", "0=2G,4G") as machine:
        worker = machine.worker()
        worker("one, two = rm.Client(), rm.Client()")
        assert worker("one.fb_info(rm.RAM_SIZE)") == [16 * GIB]
        assert worker("rm.status_of(one.fb_info, rm.HEAP_FREE)") == rm.NO_PERMISSION
        assert worker("rm.status_of(one.pids)") == rm.NO_PERMISSION
        worker("one.subscribe(1); two.subscribe(2); h, _ = two.allocate(3 * GIB)")
        assert worker("rm.status_of(one.allocate, 3 * GIB)") == rm.NO_MEMORY
        assert worker("rm.status_of(one.dup, two.handle, h)") == rm.NOT_SUPPORTED
        assert worker("one.heap_info()[:2], two.heap_info()[:2]") == ((2 * GIB, 2 * GIB), (4 * GIB, GIB))
        small, large = worker("nvml.mig_uuids()")
        assert [instance["uuid"] for instance in machine.gpu()["mig"]] == [small, large]
        tenant = machine.worker(env={"CUDA_VISIBLE_DEVICES": large})
        assert tenant("cuda.start(); cuda.memory_info()") == (506 * MIB, 4 * GIB)
        assert worker(f"nvml.processes({small!r}), nvml.processes({large!r})") == (
            [], [(tenant.process.pid, 518 * MIB)])
