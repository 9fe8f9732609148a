"""explain, status, top and the report never say that all is well when it is not."""

import json
import re

import pytest
from harness import CONTEXT_BYTES, GIB
from harness.ledger import ledger_path
from harness.machine import hold, python
from harness.paths import CLI

REFUSED = "cuda.start(); cuda.code_of(cuda.alloc, 8 * GIB); cuda.launch(cuda.function(), 1)"


def verdict(source, name="q"):
    found = source.json("explain", name)
    return found["outcome"], found["cause"]


def run(machine, *command, flags=("--memory", "4G")):
    return machine.cli("run", "--name", "q", *flags, "--", *command)


def test_a_rank_that_died_has_not_recovered_because_the_others_exit_with_0(machine):
    first, *others = (machine.job("4G", env={"RANK": str(rank)}) for rank in range(4))
    for rank in others:
        rank("cuda.start()")
    first(REFUSED + "; import atexit; atexit.register(os._exit, 1); None")
    for rank in first, *others:
        rank.finish()
    assert verdict(machine) == ("out_of_memory", "quota_full")
    assert machine.quota()["exit_code"] == 1
    assert "recovered" not in machine.cli("explain", "q").stdout


@pytest.mark.parametrize("code, outcome", [(0, "recovered"), (1, "out_of_memory")])
def test_a_wrappers_exit_code_does_not_speak_for_the_refused_process(machine, code, outcome):
    done = run(machine, "sh", "-c", '"$@"; exit 0', "sh", *python(f"{REFUSED}; exit({code})"))
    assert done.returncode == 0 and verdict(machine)[0] == outcome


def test_a_forked_child_that_exits_with_0_does_not_speak_for_its_parent(machine):
    run(machine, "sh", "-c", '"$@"; exit 0', "sh",
        *python(f"{REFUSED}\nif os.fork() == 0: exit(0)\nos.wait(); exit(1)"))
    assert verdict(machine) == ("out_of_memory", "quota_full")


@pytest.mark.parametrize("code, expected", [(0, ("recovered", None)), (1, ("out_of_memory", "record_lost"))])
def test_recoveries_that_overwrite_a_record_do_not_hide_a_death(machine, code, expected):
    survivor = machine.job("4G")
    survivor("cuda.start()")
    run(machine, "env", "RANK=5", *python(f"{REFUSED}; exit({code})"))
    survivor("for _ in range(5): cuda.code_of(cuda.alloc, 8 * GIB)\ncuda.alloc(GIB)")
    assert verdict(machine) == expected
    assert ("(rank 5, " in machine.cli("explain", "q").stdout) == bool(code)


def test_an_enclosing_quota_tells_of_a_refusal_inside_it(machine):
    run(machine, CLI, "run", "--name", "inner", "--memory", "1G", "--", *python(f"{REFUSED}; exit(1)"),
        flags=("--memory", "12G"))
    assert "No request" not in machine.cli("explain", "q").stdout
    assert "a quota inside this one refused" in machine.json("explain", "q")["note"]


def test_a_full_disk_is_the_cause_in_every_view(host):
    host.check("mkdir /small && mount -t tmpfs -o size=320k none /small")
    env = {"GPUQUOTA_DIR": "/small"}
    done = host.cli("run", "--name", "q", "--memory", "2G", "--report", "--", "/stage/total", env=env)
    assert done.returncode == 1 and "No GPU memory was used" not in done.stderr
    assert re.search("gpuquota: cause: .*No space left", done.stderr)
    assert verdict(host, "/small/q.ledger") == ("out_of_memory", "cannot_count")
    for command in "explain", "status":
        text = " ".join(host.cli(command, "q", env=env).stdout.split())
        assert "No space left" in text and "No request" not in text
    assert "(counting failed)" in host.cli("top", "--all", env=env).stdout
    assert re.search(r"^gpuquota_counting_failed{.*} 1$", host.cli("metrics", env=env).stdout, re.M)


def test_a_config_file_that_was_bad_for_a_while_is_the_cause(host):
    job = "echo memory = lots >/etc/gpuquota.conf; /stage/total; code=$?; rm /etc/gpuquota.conf; exit $code"
    assert host.cli("run", "--memory", "2G", "--", "sh", "-c", job).returncode == 1
    found = host.json("explain")
    assert found["cause"] == "cannot_count" and '"lots"' in found["explanation"]
    assert found["quota"]["uncounted"]["refused"]


def test_a_damaged_enclosing_ledger_is_the_cause(machine):
    run(machine, CLI, "run", "--name", "inner", "--", "sh", "-c",
        'printf garbage! | dd of="$0" conv=notrunc; exec "$@"', ledger_path(), *python("cuda.start()"))
    found = machine.json("explain", "inner")
    assert found["cause"] == "cannot_count" and str(ledger_path()) in found["explanation"]


def test_a_healthy_quota_does_not_answer_for_a_damaged_one(machine):
    machine.cli("run", "--name", "earlier", "--", *python("cuda.start()"))
    assert run(machine, "sh", "-c", 'printf garbage! | dd of="$0" conv=notrunc; exec "$@"', ledger_path(),
               *python("cuda.start()")).returncode == 1
    for words in [], ["q"]:
        done = machine.cli("explain", *words)
        assert (done.returncode, done.stdout) == (1, "") and str(ledger_path()) in done.stderr


def test_memory_that_was_let_through_uncounted_is_reported(new_machine):
    machine = new_machine("--driver", "620.10", "--grow-alloc", "8")
    done = machine.cli("run", "--name", "q", "--report", "--", *python("cuda.start()"))
    assert done.returncode == 0 and "No GPU memory was used" not in done.stderr
    found = machine.json("explain", "q")
    assert "went uncounted" in found["note"] and not found["quota"]["uncounted"]["refused"]


def test_status_and_top_count_what_the_driver_refused(machine):
    machine.worker()("cuda.start(); cuda.alloc(13 * GIB)")
    machine.job("8G")("cuda.start(); cuda.code_of(cuda.alloc, 4 * GIB)")
    for command in "status", "top":
        assert re.search("[12] failed in the driver", machine.cli(command).stdout)


@pytest.mark.parametrize("driver", ["535.43.02", "535.86.10", "535.98", "535.104.05"])
def test_top_lists_every_unmetered_process_on_535(new_machine, driver):
    machine = new_machine("--driver", driver)
    workers = [machine.worker() for _ in range(3)]
    for worker in workers:
        hold(worker, 1024)
    listed = json.loads(machine.cli("top", "--json").stdout)["gpus"][0]["unmetered"]
    assert {process["pid"]: process["used_bytes"] for process in listed} == {
        worker("os.getpid()"): CONTEXT_BYTES + GIB for worker in workers}
