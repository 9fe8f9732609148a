"""The Python module, from the checkout. tests/deploy/test_wheel.py installs it."""

import json
import os
import sys

import pytest
from harness import CONTEXT_BYTES, GIB, MIB
from harness.ledger import ledger_path
from harness.machine import hold, preloading
from harness.needs import require
from harness.paths import CLI, IMPORT_MODULE, LIBRARY, PLAIN_BUILD_DIR, ROOT
from harness.process import WorkerError, output, run

SPIKE = "cuda.free(cuda.alloc({}))".format


def with_module(worker):
    worker(IMPORT_MODULE)
    return worker


@pytest.fixture
def job(machine):
    return with_module(machine.job("8G"))


def test_peaks_nest_and_leave_the_runs_own_alone(machine, job):
    assert job(f"""
        cuda.start(); {SPIKE("4 * GIB")}
        with gpuquota.peak() as outer:
            {SPIKE("2 * GIB")}
            with gpuquota.peak() as first:
                {SPIKE("GIB")}
            so_far = outer.bytes
            with gpuquota.peak() as second:
                {SPIKE("3 * GIB")}
            with gpuquota.peak() as idle:
                pass
        {SPIKE("3 * GIB + 64 * MIB")}
        [first.bytes, so_far, second.bytes, idle.bytes, outer.bytes]
        """) == [CONTEXT_BYTES + size * GIB for size in (1, 2, 3, 0, 3)]
    account = machine.account()
    assert account["peak_bytes"] == account["processes"][0]["peak_bytes"] == CONTEXT_BYTES + 4 * GIB


def test_a_peak_equals_the_drivers_on_gpus_that_are_opened_inside_it(machine, job):
    job("""
        with gpuquota.peak() as p:
            before = p.bytes, p.by_gpu
            cuda.start(1); cuda.free(cuda.alloc(2 * GIB + 12345))
            cuda.start(0); cuda.alloc(GIB); cuda.code_of(cuda.alloc, 8 * GIB)
        """)
    peaks = {gpu: machine.gpu(gpu)["peak"] for gpu in (0, 1)}
    assert job("before, p.bytes, p.by_gpu") == ((0, {}), peaks[1], peaks)


def test_a_peak_covers_the_quotas_other_processes_and_no_others(machine, job):
    other, stranger = machine.job(), machine.job(name="stranger")
    nested = machine.job(inside=(CLI, "run", "--"))
    job("p = gpuquota.peak().__enter__()")
    hold(stranger, 4096)
    hold(nested, 512)
    other("cuda.start(); " + SPIKE("GIB"))
    output(machine.cli("set", "q", "--reset-peak"))
    assert job("p.bytes") == 2 * CONTEXT_BYTES + GIB + 512 * MIB


@pytest.mark.parametrize("dies_inside", [False, True])
def test_a_killed_process_counts_only_while_it_lived(machine, job, dies_inside):
    job("cuda.start(); " + SPIKE("7 * GIB"))  # no later allocation is a peak of the run
    doomed = machine.job()
    hold(doomed, 2048)
    if dies_inside:
        job("p = gpuquota.peak().__enter__()")
    machine.kill(doomed)
    if not dies_inside:
        job("p = gpuquota.peak().__enter__()")
    job(SPIKE("GIB"))
    assert job("p.bytes") == (2 * CONTEXT_BYTES + 2 * GIB if dies_inside else CONTEXT_BYTES + GIB)


def test_a_block_that_raises_has_its_peak(job):
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        job(f"with gpuquota.peak() as p:\n cuda.start(); {SPIKE('GIB')}; 1 / 0")
    assert job(SPIKE("2 * GIB") + "; p.bytes") == CONTEXT_BYTES + GIB


def test_a_worker_can_return_its_peak(job):
    assert job(f"""
        import pickle
        with gpuquota.peak() as p:
            cuda.start(); {SPIKE("GIB")}
        pickle.loads(pickle.dumps(p)).by_gpu""") == {0: CONTEXT_BYTES + GIB}


def test_a_forked_child_does_not_end_its_parents_peak(job):
    assert job(f"""
        with gpuquota.peak() as p:
            if child := os.fork():
                status = os.waitpid(child, 0)[1]
                cuda.start(); {SPIKE("GIB")}
        if not child:
            try:
                p.bytes
            except gpuquota.Error:
                os._exit(0)
            os._exit(1)
        status, p.bytes""") == (0, CONTEXT_BYTES + GIB)


def test_open_peaks_are_limited_and_a_killed_process_gives_its_own_back(machine, job):
    doomed = with_module(machine.job())
    doomed("peaks = [gpuquota.peak().__enter__() for _ in range(512)]")
    with pytest.raises(WorkerError, match="512 peaks at once"):
        job("gpuquota.peak().__enter__()")
    doomed("cuda.start(); " + SPIKE("2 * GIB"))
    machine.kill(doomed)
    assert job("""
        cuda.start(); wrong = []
        for size in [2 * MIB * (1 + turn % 7) for turn in range(1100)]:
            with gpuquota.peak() as p:
                cuda.free(cuda.alloc(size))
            wrong += [size] * (p.bytes != gpuquota.usage().bytes + size)
        wrong, len([line for line in open("/proc/self/maps") if line.endswith(".ledger\\n")])""") == ([], 2)


def test_usage_has_the_figures_of_status(machine, job):
    assert job("u = gpuquota.usage(); u.name, u.bytes, u.by_gpu, u.gpus") == ("q", 0, {}, ())
    doomed = machine.job()
    hold(doomed, 2048, gpu=1)
    hold(job, 1024, gpu=1)
    hold(job, 64)
    machine.kill(doomed)
    assert job("u = gpuquota.usage(); u.bytes, u.by_gpu") == (
        machine.used(1), {0: machine.used(0), 1: machine.used(1)})
    for gpu, status in zip(job("[vars(gpu) for gpu in u.gpus]"), machine.quota()["gpus"], strict=True):
        assert gpu.items() <= status.items()


@pytest.mark.parametrize("outer, expected",
                         [([], (None, None)), (["3G"], (3 * GIB, 2 * GIB - CONTEXT_BYTES))])
def test_usage_has_the_limit_of_an_enclosing_quota(machine, outer, expected):
    job = with_module(machine.job(*outer, inside=(CLI, "run", "--")))
    hold(job, 1024)
    assert job("[gpu] = gpuquota.usage().gpus; gpu.limit_bytes, gpu.free_bytes") == expected


@pytest.mark.parametrize("variables", [
    lambda _: {"GPUQUOTA_MEMORY": "2G"},
    lambda path: {"CUDA_DEVICE_MEMORY_LIMIT": "2g", "CUDA_DEVICE_MEMORY_SHARED_CACHE": path / "pod.cache"},
], ids=["variables", "hami"])
def test_a_quota_without_run_is_measured_and_still_holds(machine, tmp_path, variables):
    job = with_module(machine.worker(*preloading(LIBRARY), env=variables(tmp_path)))
    job(f"with gpuquota.peak() as p:\n cuda.start(); {SPIKE('GIB')}")
    job("refused = cuda.code_of(cuda.alloc, 2 * GIB)")
    assert job("p.bytes, refused == cuda.OUT_OF_MEMORY") == (CONTEXT_BYTES + GIB, True)


def test_marks_are_in_the_trace_in_order_and_stay_text(machine, tmp_path):
    job = with_module(machine.job(flags=[f"--profile={tmp_path}/p.json"], inside=(CLI, "run", "--"),
                                  env={"RANK": 3}))
    pid = job("""
        gpuquota.mark("load"); cuda.start(); gpuquota.mark('"é\\n\\0\\ud800'); cuda.alloc(GIB)
        gpuquota.mark("é" * 38); gpuquota.mark("é" * 39); os.getpid()""")
    assert job.finish() == 0 and sum("cut to 76 bytes" in line for line in job.stderr()) == 1
    events = json.loads((tmp_path / "p.json").read_text())["traceEvents"]
    marks = [event for event in events if event.get("s") == "g"]
    assert [mark["name"] for mark in marks] == ["load", '"é???', "é" * 38, "é" * 36 + "..."]
    assert marks[0]["args"] == {"pid": pid, "rank": 3}
    charged_at = next(event["ts"] for event in events if event["args"].get("bytes") == CONTEXT_BYTES + GIB)
    assert marks[1]["ts"] < charged_at < marks[2]["ts"]


@pytest.mark.parametrize("code, message", [
    ("gpuquota.mark(1)", "TypeError: .* not int"), ("gpuquota.mark(' ')", "ValueError: .*empty"),
    ("gpuquota.peak().bytes", "use it as: with"), ("with gpuquota.peak() as p, p: pass", "measured already")])
def test_misuse_is_explained(job, code, message):
    job("gpuquota.mark('without a profile')")
    with pytest.raises(WorkerError, match=message):
        job(code)


def test_a_damaged_ledger_gives_no_figure(job):
    job("cuda.start(); p = gpuquota.peak().__enter__()")
    with open(ledger_path(), "r+b") as ledger:
        ledger.write(bytes(16384))
    for code in "p.bytes", "gpuquota.usage()":
        with pytest.raises(WorkerError, match="gpuquota.Error: .*overwritten"):
            job(code)


@pytest.mark.parametrize("code", ["peak()", "usage()", "mark('eval')"])
def test_outside_a_quota_the_error_says_how_to_start_one(code):
    result = run(sys.executable, "-c", f"import gpuquota; gpuquota.{code}", cwd=ROOT / "python",
                 env=os.environ)
    assert "gpuquota.NoQuotaError: this process is not in a quota. Start it with: gpuquota run --" in (
        result.stderr)
    assert os.listdir(os.environ["GPUQUOTA_DIR"]) == []


def test_the_last_releases_library_is_named_as_too_old(machine):
    released = PLAIN_BUILD_DIR / "released"
    require((released / "commit").exists(), "needs the last release, which `make tests` builds")
    job = with_module(machine.worker(released / "gpuquota", "run", "--"))
    with pytest.raises(WorkerError, match="released/libgpuquota.so, is older than the Python module"):
        job("gpuquota.peak()")


def test_a_damaged_ledger_does_not_hide_the_blocks_own_exception(job):
    assert job("""
        cuda.start()
        try:
            with gpuquota.peak() as p:
                with open(os.environ["GPUQUOTA_LEDGER"], "r+b") as ledger:
                    ledger.write(bytes(64))
                raise KeyError
        except KeyError:
            pass
        repr(p)
        """) == "<Peak, not measured>"


def test_the_version_is_the_commands():
    version = output(run(sys.executable, "-c", f"{IMPORT_MODULE}print(gpuquota.__version__)"))
    assert f"gpuquota {version}" == output(run(CLI, "--version"))
