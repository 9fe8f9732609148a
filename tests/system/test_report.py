"""`run --report`, `run --profile`, and what `run` says when a limit holds nothing."""

import json
import os
import re
from html.parser import HTMLParser
from itertools import accumulate
from pathlib import Path

import pytest
from harness import CONTEXT_BYTES, GIB, MIB, frameworks
from harness.machine import python
from harness.paths import CLI
from harness.process import wait_until


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return frameworks.install(tmp_path_factory.mktemp("libraries"))


def counters(path):
    """Each counter of GPU 0, as a list of (microseconds, bytes)."""
    found = {}
    for event in json.loads(path.read_text())["traceEvents"]:
        if event["ph"] == "C" and event["pid"] == 1:
            found.setdefault(event["name"], []).append((event["ts"], event["args"]["bytes"]))
    return found


def peaks(path, prefix):
    return {name[len(prefix):]: max(size for _, size in points) for name, points in counters(path).items()
            if name.startswith(prefix)}


def profiled(machine, path, *inside):
    return machine.worker(CLI, "run", "--name", "q", f"--profile={path}", "--", *inside)


def test_the_report_has_the_briefest_spike_of_each_gpu_and_process(machine, tmp_path):
    result = machine.cli("run", "--memory", "4G", "--report", f"--report={tmp_path}/r.json", "--", *python("""
if os.fork() == 0:
    cuda.start(1); cuda.alloc(GIB); os._exit(0)
os.wait()
cuda.start(0); cuda.free(cuda.alloc(3 * GIB)); cuda.code_of(cuda.alloc, 8 * GIB); print('out'); exit(5)"""))
    assert (result.returncode, result.stdout) == (5, "out\n")
    assert f"GPU 0: peak 3.51 GiB ({3 * GIB + CONTEXT_BYTES} bytes) of 4 GiB" in result.stderr
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["exit_code"], report["preallocations"]) == (5, [])
    for gpu, size in zip(report["gpus"], (3 * GIB, GIB), strict=True):
        assert [gpu["peak_bytes"], *(row["peak_bytes"] for row in gpu["processes"])] == [
            size + CONTEXT_BYTES] * 2
    assert [gpu["refusals"] > 0 for gpu in report["gpus"]] == [True, False]


def test_the_report_has_gpu_time_without_a_share(machine, tmp_path):
    machine.cli("run", f"--report={tmp_path}/r.json", "--", *python("""
cuda.start(); kernel = cuda.function()
for _ in range(40):
    cuda.launch(kernel, 10_000_000)
cuda.synchronize()"""))
    report = json.loads((tmp_path / "r.json").read_text())
    assert 0.2 < report["gpus"][0]["gpu_seconds"] <= report["elapsed_seconds"]


@pytest.mark.parametrize("code, env, framework", [
    ("load('jax'); cuda.start(); take('jax', 3 * GIB)", {}, "JAX"),
    ("load('tensorflow'); cuda.start(); take('tensorflow', 2 * GIB)", {}, "TensorFlow"),
    ("cuda.start(); take('vllm', GIB); take('vllm', 2 * GIB)", {}, "vLLM"),
    ("load('jax'); cuda.start(); take('jax', 3 * GIB)", {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, None),
    ("load('tensorflow'); cuda.start()\nfor n in range(1, 11): take('tensorflow', MIB << n)", {}, None),
    ("cuda.start(); take('torch', 3 * GIB)", {}, None),
])
def test_preallocation_is_pointed_out(machine, libraries, tmp_path, code, env, framework):
    result = machine.cli("run", "--memory", "4G", "--report", f"--report={tmp_path}/r.json", "--",
                         *python(libraries + code), env=env)
    assert result.returncode == 0, result.stderr
    expected = [framework] if framework else []
    assert re.findall(r"This peak is (\w+)'s preallocation", result.stderr) == expected
    assert [row["framework"] for row in json.loads((tmp_path / "r.json").read_text())["preallocations"]] == (
        expected)


@pytest.mark.parametrize("flags, cause", [
    (["--report=absent/r"], "No such file"), (["--profile=."], "Is a directory"), (["--report="], "needs"),
    (["--report=same", "--profile=./same"], "both name"),
])
def test_a_bad_file_costs_no_run(machine, tmp_path, flags, cause):
    result = machine.cli("run", *flags, "--", "echo", "ran", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (125, "") and cause in result.stderr


def test_a_report_that_cannot_be_written_is_no_success(machine):
    result = machine.cli("run", "--report=/dev/full", "--", "true")
    assert result.returncode == 125 and "No space left" in result.stderr


@pytest.mark.parametrize("inside", [(), (CLI, "run", "--")], ids=["plain", "nested"])
def test_the_profile_names_the_library_behind_each_allocation(machine, libraries, tmp_path, inside):
    job = profiled(machine, tmp_path / "p.json", *inside)
    job(libraries + "cuda.start(); take('nccl', 64 * MIB); take('cublas', 32 * MIB)\n"
        "cuda.free(take('torch', GIB))")
    assert job.finish() == 0
    assert peaks(tmp_path / "p.json", "library: ") == {
        "CUDA driver": CONTEXT_BYTES, "NCCL": 64 * MIB, "cuBLAS": 32 * MIB, "PyTorch": GIB}
    assert peaks(tmp_path / "p.json", "total") == {"": machine.account()["peak_bytes"]}
    assert not list(Path(os.environ["GPUQUOTA_DIR"]).glob("*.profile"))


def test_a_killed_process_ends_in_the_profile_when_it_does(machine, tmp_path):
    job = profiled(machine, tmp_path / "p.json")
    job("None")
    doomed = machine.job()
    pid = doomed("cuda.start(); cuda.alloc(2 * GIB); os.getpid()")
    machine.kill(doomed)
    job("time.sleep(0.5); cuda.start(); cuda.alloc(GIB)")
    job.finish()
    [points] = [points for name, points in counters(tmp_path / "p.json").items() if f"PID {pid}:" in name]
    assert points[-1][1] == 0
    totals = counters(tmp_path / "p.json")["total"]
    next_charge = min(at for at, size in totals if size and at > points[-1][0])
    assert next_charge - points[-1][0] >= 500_000
    assert peaks(tmp_path / "p.json", "total") == {"": 2 * GIB + CONTEXT_BYTES}


def test_shared_memory_is_in_the_profile_once_and_outlives_its_exporter(machine, tmp_path):
    importer = profiled(machine, tmp_path / "p.json")
    importer("cuda.start()")
    exporter = machine.job()
    handle = exporter("cuda.start(); cuda.ipc_export(cuda.alloc(GIB))")
    importer(f"cuda.ipc_open({handle})")
    machine.kill(exporter)
    importer("cuda.alloc(2 * GIB)")
    importer.finish()
    assert peaks(tmp_path / "p.json", "total") == {"": 3 * GIB + CONTEXT_BYTES}
    assert (2 * GIB + 2 * CONTEXT_BYTES) not in [size for _, size in counters(tmp_path / "p.json")["total"]]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


def test_the_page_is_self_contained_keeps_a_spike_and_escapes_text(machine, libraries, tmp_path):
    """tests/browser checks what is drawn."""
    machine.cli("run", "--name", "<script>", "--memory", "4G", f"--profile={tmp_path}/p.html", "--", *python(
        f"#</code><script>\n{libraries}\ncuda.start(); take('odd', 2 * MIB)\n"
        "cuda.free(take('torch', 3 * GIB)); cuda.code_of(cuda.alloc, 8 * GIB)"))
    page = Page(tmp_path / "p.html")
    assert [tag for tag, attributes in page.tags if tag == "script" or {"src", "href"} & set(attributes)] == [
        "script"]
    assert "GPU memory of <script>" in page.text
    assert [text for text in page.text if re.fullmatch("Peak 3.51 GiB.* limit 4 GiB, card 15.8 GiB.", text)]
    [data] = [json.loads(text) for text in page.text if text.startswith("{")]
    [gpu] = data["gpus"]
    assert data["library"] == ["CUDA driver", "<img src=x>?.so", "PyTorch"]
    assert max(accumulate(step[1] for step in gpu["steps"])) == machine.account("<script>")["peak_bytes"]
    assert {failure["requested"] for failure in gpu["failures"]} == {8 * GIB}


def test_a_log_left_by_a_killed_run_goes_with_its_ledger(machine, tmp_path):
    job = profiled(machine, tmp_path / "p.json")
    job("cuda.start()")
    job.kill()
    job.finish()
    folder = Path(os.environ["GPUQUOTA_DIR"])
    wait_until(lambda: not machine.quota()["active"])
    assert (folder / "q.ledger.profile").exists()
    os.utime(folder / "q.ledger", (0, 0))
    machine.cli("run", "--", "true")
    assert list(folder.iterdir()) == []


def test_an_unmetered_descendant_gets_one_warning_and_a_metered_one_none(machine):
    job = machine.job("4G")
    # The raw system call is a way past the hooks that put the preload back.
    pid = job("""
import ctypes, subprocess, sys, platform
cuda.start()
script = "from harness import cuda; import sys; cuda.start(); print(flush=True); sys.stdin.read()"
def start(code):
    child = subprocess.Popen([sys.executable, '-c', code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    child.stdout.readline()
    return child
others = ':'.join(name for name in os.environ['LD_PRELOAD'].split(':') if '.ledger' not in name)
environment = [f'{k}={v}'.encode() for k, v in {**os.environ, 'LD_PRELOAD': others}.items()]
escape = f'''
import ctypes
def array(words): return (ctypes.c_char_p * (len(words) + 1))(*words)
ctypes.CDLL(None).syscall({59 if platform.machine() == "x86_64" else 221}, {sys.executable.encode()},
                          array([{sys.executable.encode()}, b"-c", {script.encode()}]),
                          array({environment}))'''
children = start(script), start(escape)
children[1].pid""")
    wait_until(job.stderr)
    # A second warning shows that `run` has looked again, and has not repeated the first.
    later = job("children += (start(escape),); children[2].pid")
    wait_until(lambda: len(job.stderr()) > 1)
    job.finish()
    assert [re.findall(r"PID (\d+) .*unmetered", line) for line in job.stderr()] == [[str(pid)], [str(later)]]


def test_a_limit_that_held_nothing_is_pointed_out(machine):
    assert "nothing under this quota opened a GPU" in machine.cli("run", "--memory", "1G", "true").stderr
    assert machine.cli("run", "--", "true").stderr == ""
    assert machine.cli("run", "--memory", "1G", "--", *python("cuda.start()")).stderr == ""
    assert "nothing under" not in machine.cli("run", "--memory", "1G", "--", "/absent").stderr
