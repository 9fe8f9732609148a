"""Whatever befalls a ledger, the program recovers or gets one line. It is never unlimited in silence."""

import os
import shutil
import struct
import time

import pytest
from harness import GIB, MIB, rm
from harness.ledger import field, ledger_path, patch, set_field
from harness.machine import python
from harness.needs import require_success
from harness.paths import CLI
from harness.process import TIMEOUT, run, wait_until
from harness.stress import under_quota

TAKE = "rm.status_of(rm.Client().allocate, {})".format
PRIVATE_MOUNTS = ["unshare", "--user", "--map-root-user", "--mount"]


def with_mounts(script, folder):
    """A prefix that runs the script, with the folder as $0, in a mount namespace of the command's own."""
    prefix = [*PRIVATE_MOUNTS, "sh", "-ec", script + '; exec "$@"', str(folder)]
    require_success(run(*prefix, "true"), "cannot make this mount here")
    return prefix


def assert_one_line(lines, cause):
    assert len(lines) == 1 and cause in lines[0] and "GPU memory is refused" in lines[0], lines


def assert_refused(machine, cause, **options):
    done = under_quota(machine, "1G", *python(f"print({TAKE(MIB)}, {TAKE(MIB)})"), **options)
    assert (done.returncode, done.stdout) == (0, f"{rm.NO_MEMORY} {rm.NO_MEMORY}\n"), done.stderr
    assert_one_line(done.stderr.splitlines(), cause)


def start_worker(machine, **settings):
    return machine.preloaded(MEMORY="1G", LEDGER=ledger_path(), **settings)


def test_a_missing_directory(machine):
    ledger_path().parent.rmdir()
    assert_refused(machine, "its directory is missing (No such file or directory)")


@pytest.mark.parametrize("options, cause", [
    ("ro", "Read-only file system"), ("size=64k", "file system is full"), ("nr_inodes=1", "No space left"),
    ("size=320k", "cannot extend the ledger")])
def test_a_read_only_or_full_directory(machine, options, cause):
    mounts = with_mounts(f'mount -t tmpfs -o {options} none "$0"', ledger_path().parent)
    assert_refused(machine, cause, before=mounts)


def test_a_disk_that_has_no_room_for_shares(machine):
    code = python("c = rm.Client(); c.share(c.allocate(GIB)[0]); print(rm.status_of(c.allocate, 1))")
    done = under_quota(machine, "1G", *code,
                       before=with_mounts('mount -t tmpfs -o size=512k none "$0"', ledger_path().parent))
    assert done.stdout == f"{rm.NO_MEMORY}\n"
    assert "No space left on device). Each holder now pays" in done.stderr


def test_a_limit_on_file_size(machine):
    assert_refused(machine, "`ulimit -f` is below", before=["prlimit", "--fsize=1000000"])


DAMAGE = {
    "empty": (lambda path: os.truncate(path, 0), "not a gpuquota ledger"),
    "short": (lambda path: os.truncate(path, 20000), "cut short"),
    "garbage": (lambda path: patch(path, 0, b"\xa5" * 400_000), "not a gpuquota ledger"),
    "zeros": (lambda path: (os.truncate(path, 0), os.truncate(path, field("file").size)),
              "not a gpuquota ledger"),
    "version": (lambda path: set_field(path, "header.layout.version", struct.pack("I", 7)), "has format 7"),
    "counts": (lambda path: set_field(path, "gpus[0].head", b"\xff" * 8), "are damaged"),
    "fifo": (lambda path: (path.unlink(), os.mkfifo(path)), "not a regular file"),
    "link": (lambda path: (path.unlink(), path.symlink_to("/dev/null")), "symbolic link"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_file_that_is_found_damaged(machine, kind):
    first = start_worker(machine)
    assert first(TAKE(MIB)) == 0 and first.finish() == 0
    damage, cause = DAMAGE[kind]
    damage(ledger_path())
    assert_refused(machine, cause)
    ledger_path().unlink()
    assert start_worker(machine)(TAKE(GIB)) == 0


@pytest.mark.parametrize("policy", ["fail", "allow"])
@pytest.mark.parametrize("kind", ["empty", "short", "garbage", "zeros"])
def test_a_file_that_is_damaged_while_in_use(machine, kind, policy):
    job = start_worker(machine, ON_ERROR=policy)
    job("c = rm.Client(); handle, _ = c.allocate(MIB)")
    DAMAGE[kind][0](ledger_path())
    time.sleep(0.03)  # the library looks at the file's size every 10 ms at most
    assert job("c.free(handle); c.heap_info(); c.pids(); rm.status_of(c.allocate, 2 * GIB)") == (
        rm.NO_MEMORY if policy == "fail" else 0)
    [line] = job.stderr()
    assert "cut short or overwritten while in use" in line and ("warning" in line) == (policy == "allow")
    assert job.finish() == 0


@pytest.mark.parametrize("deleted", ["file", "directory"])
@pytest.mark.parametrize("start", [lambda machine: machine.job("1G", name="default"),
                                   lambda machine: machine.preloaded(MEMORY="1G")], ids=["run", "preload"])
def test_a_ledger_that_is_deleted_while_in_use_gives_no_second_limit(machine, start, deleted):
    old = start(machine)
    old("c = rm.Client(); c.allocate(512 * MIB)")
    ledger_path("default").unlink()
    if deleted == "directory":
        shutil.rmtree(ledger_path().parent)
    new = start(machine)
    assert new(TAKE(GIB)) == new(TAKE(MIB)) == rm.NO_MEMORY
    assert_one_line(new.stderr(), "was deleted while in use")
    assert old("[rm.status_of(c.allocate, size) for size in (512 * MIB, 1)]") == [0, rm.NO_MEMORY]
    assert old(TAKE(MIB)) == rm.NO_MEMORY and "deleted or moved while in use" in old.stderr()[-1]
    old.finish()
    assert new(TAKE(GIB)) == 0


@pytest.mark.parametrize("flags", [[], ["--report"], ["--profile=/dev/null"]], ids=str)
@pytest.mark.parametrize("size", [0, 4096, 20000])
def test_run_outlives_a_ledger_that_is_cut_short(machine, flags, size):
    shrink = f"os.truncate(os.environ['GPUQUOTA_LEDGER'], {size})"
    code = python(f"import time; {TAKE(MIB)}; {shrink}; time.sleep(0.05); os._exit(3)")
    done = machine.cli("run", "--memory", "1G", *flags, "--", *code)
    assert done.returncode == 3
    assert ("ledger" in done.stderr) == bool(flags) and "nothing under this quota" not in done.stderr


@pytest.mark.parametrize("deleted", ["link", "directory"])
def test_run_puts_a_deleted_link_back(machine, deleted):
    job, link = machine.job("1G"), ledger_path().with_suffix(".ledger.so")
    assert job(f"c = rm.Client(); rm.status_of(c.allocate, {512 * MIB})") == 0
    link.unlink() if deleted == "link" else shutil.rmtree(link.parent)
    wait_until(lambda: job.stderr())
    child = python(f"print({TAKE(GIB)}, {TAKE(MIB)})")
    answers = job(f"import subprocess; subprocess.check_output({child}, text=True)")
    assert answers == f"{rm.NO_MEMORY} {0 if deleted == 'link' else rm.NO_MEMORY}\n"
    first, second = job.stderr()
    assert "was deleted, and is back" in first
    assert ("cannot open the ledger" in second) == (deleted == "directory")


def test_containers_that_use_one_path_for_different_ledgers_leave_each_other_alone(machine):
    private = with_mounts('mount -t tmpfs none "$0"', ledger_path().parent)
    assert [machine.job("1G", before=private)(TAKE(GIB)) for _ in range(2)] == [0, 0]


def test_a_ledger_on_a_containers_root_file_system_is_seen_to_be_in_use(machine):
    overlay = with_mounts('mount -t tmpfs none "$0"; cd "$0"; mkdir low up work; '
                          'mount -t overlay -o lowerdir=low,upperdir=up,workdir=work none "$0"',
                          ledger_path().parent)
    job = machine.job("1G", before=overlay)
    assert job(TAKE(GIB)) == 0
    inside = ["nsenter", "-U", "-m", "--preserve-credentials", "-t", job("os.getpid()"), CLI]
    assert "(active)" in machine.run(*inside, "status", "q").stdout
    second = machine.run(*inside, "run", "--name", "q", "--memory", "2G", "true")
    assert "in use with a different" in second.stderr
    count = "len(os.listdir('/proc/self/fd'))"
    before = job(count)
    job("for _ in range(20): c = rm.Client(); rm.status_of(c.allocate, MIB); c.free(c.handle); c.close()")
    assert job(count) == before


def test_more_processes_than_slots(machine):
    done = under_quota(machine, "1G", *python("""
import signal
hold, release = os.pipe()
def newcomer():
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        os.close(release); os.write(writing, b"%d" % rm.status_of(rm.Client().allocate, 1)); os.read(hold, 1)
        os._exit(0)
    os.close(writing)
    with open(reading) as answer: return pid, int(os.read(answer.fileno(), 9))
joined = [newcomer() for _ in range(1088)]
print({status for _, status in joined}, newcomer()[1])
os.kill(joined[500][0], signal.SIGKILL); os.waitpid(joined[500][0], 0)
print(newcomer()[1])
"""), timeout=3 * TIMEOUT)
    assert done.stdout == f"{{0}} {rm.NO_MEMORY}\n0\n", done.stderr
    assert_one_line(done.stderr.splitlines(), "all 1088 slots")


def test_more_shares_than_the_table_holds(machine):
    job = start_worker(machine)
    job("c = rm.Client()\nfor _ in range(4096): c.share(c.allocate(1)[0])")
    assert not job.stderr()
    job("for _ in range(3): c.share(c.allocate(1)[0])")
    [line] = job.stderr()
    assert "room for 4096 pieces of shared memory" in line and machine.agreed() == 4099 * 65536


@pytest.mark.parametrize("memory, warns", [
    ("7=4G", True), ("GPU-0123456789ab=4G", True), ("1=4G,7=4G", True),
    ("1=4G", False), ("7=4G,2G", False), ("0=2G,7=4G", False)])
def test_a_limit_for_a_gpu_that_is_not_there(machine, memory, warns):
    job = machine.preloaded(MEMORY=memory)
    assert job(TAKE(MIB)) == job(TAKE(MIB)) == 0
    assert ["no memory limit on GPU 0" in line for line in job.stderr()] == [True] * warns


def test_a_limit_by_uuid_for_another_gpu_is_no_mistake(machine):
    job = machine.preloaded(MEMORY=machine.gpu(1)["uuid"] + "=4G")
    assert job(TAKE(MIB)) == 0 and not job.stderr()
