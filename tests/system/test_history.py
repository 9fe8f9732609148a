"""`history`, and `explain` for runs whose ledgers are gone."""

import json
import os
import re
import shutil
import signal
import stat
import time
from pathlib import Path

import pytest
from harness import CONTEXT_BYTES, GIB
from harness.machine import hold, python
from harness.paths import CLI
from harness.process import output, wait_until

CRASH = "cuda.start(); cuda.alloc(GIB); cuda.alloc(4 * GIB)"


def folder():
    return Path(os.environ["XDG_STATE_HOME"], "gpuquota", "history")


def runs(machine, *words):
    return machine.json("history", *words)["runs"]


def reboot():
    shutil.rmtree(os.environ["GPUQUOTA_DIR"])


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def said(machine, *words):
    return " ".join(output(machine.cli("explain", *words)).split())


def test_a_run_is_listed_with_what_it_needed(machine):
    assert runs(machine) == [] and "No runs" in output(machine.cli("history"))
    work = ("cuda.start(1); cuda.alloc(2 * GIB); "
            "cuda.start(0); cuda.launch(cuda.function(), 5000000); cuda.synchronize()")
    before = time.time()
    machine.cli("run", "--name", "ok", "--compute", "50", "--", *python(work))
    machine.cli("run", "--memory", "4G", "--", *python(CRASH))
    machine.cli("run", "--", "sh", "-c", "kill -TERM $$")
    ok, crashed, killed = runs(machine)
    assert (ok["name"], ok["exit_code"], ok["peak_bytes"], ok["outcome"]) == (
        "ok", 0, CONTEXT_BYTES + 2 * GIB, "healthy")
    assert [gpu["peak_bytes"] for gpu in ok["gpus"]] == [CONTEXT_BYTES, CONTEXT_BYTES + 2 * GIB]
    assert ok["command"].endswith("cuda.synchronize()") and ok["gpu_seconds"] > 0
    assert before <= ok["submitted_at"] <= ok["started_at"] <= ok["ended_at"] <= crashed["submitted_at"]
    assert [crashed[key] for key in ("exit_code", "peak_bytes", "limit_bytes", "cause", "gpu_seconds")] == [
        1, CONTEXT_BYTES + GIB, 4 * GIB, "quota_full", None]
    assert crashed["refusals"] == machine.account(crashed["name"])["refusals"] > 0
    assert (killed["exit_code"], killed["signal"], killed["peak_bytes"]) == (None, signal.SIGTERM, 0)
    lines = output(machine.cli("history")).splitlines()
    assert re.match(rf"{crashed['id']} .* 1 \(OOM\) +1.51 GiB +4 GiB +\d +- +/.*python", lines[2])
    assert re.search(r"sig 15 .* sh -c kill -TERM \$\$$", lines[3])
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder(), *folder().iterdir())] == [
        0o700, 0o600, 0o600, 0o600]


def test_a_sweep_fits_a_terminal_and_shows_what_differs(machine):
    long = ["--config", "configs/resnet50_imagenet_baseline.yaml", "--batch"]
    for size in 512, 1024, 4096:
        job = python("import sys; cuda.start(); cuda.alloc(int(sys.argv[4]) * MIB)")
        machine.cli("run", "--memory", "4G", "--", *job, *long, size, "--epochs", "90")
    *rows, _, note = output(machine.cli("history", env={"COLUMNS": 80})).splitlines()
    assert max(map(len, [*rows, note])) <= 80 and "gpuquota explain RUN says how much" in note
    assert {"RUN", "EXIT", "PEAK", "REFUSED", "COMMAND"} <= set(rows[0].split()) and "GPU" not in rows[0]
    for row, run, size in zip(rows[1:], runs(machine), (512, 1024, 4096), strict=True):
        assert row.startswith(run["id"]) and f"batch {size}" in row
    for columns in "", 20, 1000:  # a pipe, too narrow for any of it, and wide
        assert " ".join(long) in output(machine.cli("history", env={"COLUMNS": columns}))


def test_columns_line_up_beside_a_name_that_is_not_ascii(machine):
    for name in "résumé", "resume":
        machine.cli("run", "--name", name, "--", "true")
    assert len({line.rindex(" ") for line in output(machine.cli("history")).splitlines()}) == 1


def test_figures_that_several_runs_shared_are_marked(machine):
    first = machine.job("4G")
    hold(first, 1024)
    machine.cli("run", "--name", "q", "--", "true")
    first.finish()
    machine.cli("run", "--name", "q", "--", "true")
    assert [(run["shared"], run["peak_bytes"]) for run in runs(machine)] == [
        (True, CONTEXT_BYTES + GIB), (True, CONTEXT_BYTES + GIB), (False, 0)]
    text = output(machine.cli("history"))
    assert text.count("*1.51 GiB") == 2 and "*0 B" not in text and "the same --name" in text


def test_a_run_that_asked_for_a_negative_size_is_kept(machine):
    machine.cli("run", "--memory", "2G", "--", *python("rm.Client().allocate(2 ** 64 - GIB)"))
    assert [run["outcome"] for run in runs(machine)] == ["out_of_memory"]


def test_a_run_that_is_named_after_its_program_is_found_beside_that(machine, tmp_path):
    for name in "train", "other":
        (tmp_path / name).write_text("#!/bin/sh\n")
    machine.cli("run", "--name", "train", "--memory", "2G", "--", *python(CRASH))
    reboot()
    assert "the quota is full" in output(machine.cli("explain", "train", cwd=tmp_path))
    result = machine.cli("explain", "other", cwd=tmp_path)
    assert result.returncode == 1 and "not a gpuquota ledger" in result.stderr


def test_status_points_to_explain_for_a_run_that_is_only_in_the_history(machine):
    machine.cli("run", "--name", "train", "--", "true")
    reboot()
    for name in "train", "other":
        result = machine.cli("status", name)
        assert result.returncode == 1 and ("gpuquota explain" in result.stderr) == (name == "train")


@pytest.mark.parametrize("argument", ["", "x" * 300, " x" * 150, "x " * 150],
                         ids=["whole", "cut", "cut at a space", "cut after a space"])
def test_a_command_that_was_cut_ends_in_a_mark(machine, argument):
    job = machine.job("2G", inside=("sh", "-c", f'exec "$@" "{argument}"', "sh"))
    hold(job, 1)
    job("cuda.code_of(cuda.alloc, 4 * GIB)")
    marks = [output(machine.cli(verb)).count("...") for verb in ("status", "explain")]
    job.finish()
    marks.append(output(machine.cli("status")).count("..."))
    assert marks == ([2, 3, 1] if argument else [0, 0, 0])


def test_every_printed_command_of_a_sweep_works_and_status_stays_short(machine):
    job = python("import sys; rm.Client().allocate(int(sys.argv[1]) * MIB)")
    sweep = machine.run("sh", "-c", 'for n in $(seq 101 120); do "$@" $n & done; wait', "sh",
                        CLI, "run", "--memory", "100M", "--", job[0], "-S", *job[1:])
    names = re.findall(r"gpuquota explain (\S+)", sweep.stderr)
    assert len(names) == 20 and sorted(names) == sorted(run["id"] for run in runs(machine))
    assert sorted(machine.json("explain", name)["failure"]["requested_bytes"] >> 21 for name in names) == [
        (size + 1) // 2 for size in range(101, 121)]
    lines = output(machine.cli("status")).splitlines()
    assert len(lines) == 6 and "gpuquota history" in lines[-1]
    assert all(re.search(r"exit code 1, peak 0 B, 1 refused: .* 1\d\d$", line) for line in lines[:-1])


def test_after_a_reboot_explain_says_the_same_and_knows_who_is_still_there(machine):
    neighbour = machine.worker()
    pid = hold(neighbour, 12288)
    machine.cli("run", "--name", "a b", "--", *python(CRASH))
    text, found = output(machine.cli("explain")), machine.json("explain")
    reboot()
    for words in [], ["a b"], [found["quota"]["ledger"]]:
        assert output(machine.cli("explain", *words)).startswith(text)
    recalled = machine.json("explain", "a b")
    assert recalled.pop("run")["cause"] == "card_full" and f"kill {pid}" in text
    assert recalled["quota"].pop("started_at") == pytest.approx(found["quota"].pop("started_at"), abs=60)
    assert recalled == found
    neighbour.finish()
    assert f"PID {pid}" in said(machine) and "kill" not in said(machine)
    assert [(one["running"], one["action"]) for one in machine.json("explain")["neighbours"]] == [
        (False, None)]
    assert "gpuquota history" in machine.cli("explain", "another").stderr


def test_earlier_runs_of_a_name_are_explained_by_their_id(machine):
    for size in "2G", "8G":
        machine.cli("run", "--name", "train", "--memory", size, "--", *python(f"{CRASH} # {size}"))
    first, second = runs(machine)
    assert machine.json("explain", first["id"])["outcome"] == "out_of_memory"
    for _ in "live", "recalled":
        for words in [], ["train"], [second["id"]]:
            assert machine.json("explain", *words)["outcome"] == "healthy"
        shutil.rmtree(os.environ["GPUQUOTA_DIR"], ignore_errors=True)


def test_without_a_name_a_recent_failure_is_found_among_later_runs(machine):
    machine.cli("run", "--name", "crashed", "--memory", "2G", "--", *python(CRASH))
    reboot()
    machine.cli("run", "--name", "fine", "--", *python("cuda.start()"))
    assert machine.json("explain")["quota"]["name"] == "crashed"


def test_a_run_is_not_blamed_for_an_earlier_one_in_a_shared_quota(machine):
    machine.job("2G")("cuda.start(); cuda.code_of(cuda.alloc, 2 * GIB)")
    machine.cli("run", "--name", "q", "--", "true")
    assert [(run["command"], run["outcome"]) for run in runs(machine)] == [("true", "healthy")]


def test_waiting_time_and_a_command_that_never_started(new_machine):
    machine = new_machine("--gpus", 1)
    machine.job(flags=["--reserve", "12G"])("None")
    assert machine.cli("run", "--memory", "8G", "--wait-timeout", "0.2", "--", "true").returncode == 124
    [run] = runs(machine)
    assert (run["exit_code"], run["started_at"]) == (124, None) and run["waiting_seconds"] >= 0.2
    assert "never started: --wait-timeout ran out" in said(machine, run["id"])


def test_a_killed_run_is_recorded_by_its_keeper(machine):
    job = machine.job("4G")
    hold(job, 1024)
    os.kill(parent(parent(job("os.getpid()"))), signal.SIGKILL)
    [run] = wait_until(lambda: [run for run in runs(machine) if run["ended_at"]])
    assert (run["signal"], run["peak_bytes"]) == (signal.SIGKILL, CONTEXT_BYTES + GIB)


def test_a_run_that_dies_with_its_keeper_is_known_from_its_last_entry(machine):
    job = machine.job("4G")
    pid = job("os.getpid()")
    wait_until(lambda: list(folder().glob("*.json")))
    assert runs(machine) == []
    doomed = parent(parent(pid)), parent(pid), pid
    for number in signal.SIGSTOP, signal.SIGKILL:
        for process in doomed:
            os.kill(process, number)
    [run] = wait_until(lambda: runs(machine))
    assert (run["ended_at"], run["exit_code"], run["signal"]) == (None, None, None)
    assert "Its end was not recorded" in said(machine, run["id"])


def test_what_a_daemon_takes_after_run_has_returned_is_added(machine, tmp_path):
    go = tmp_path / "go"
    daemon = f"import time\nwhile not os.path.exists('{go}'): time.sleep(0.01)\ncuda.start()"
    machine.cli("run", "--", "sh", "-c", '"$@" >/dev/null 2>&1 &', "sh", *python(daemon))
    before = [run["peak_bytes"] for run in runs(machine)]
    go.touch()
    assert before == [0]
    wait_until(lambda: [run["peak_bytes"] for run in runs(machine)] == [CONTEXT_BYTES])


def test_a_ledger_that_is_deleted_or_damaged_loses_no_run(machine):
    machine.cli("run", "--", *python("cuda.start(); os.remove(os.environ['GPUQUOTA_LEDGER'])"))
    machine.cli("run", "--", "sh", "-c", ': >"$GPUQUOTA_LEDGER"')
    deleted, damaged = runs(machine)
    assert (deleted["peak_bytes"], damaged["peak_bytes"], damaged["outcome"]) == (CONTEXT_BYTES, None, None)
    reboot()
    result = machine.cli("explain", damaged["id"])
    assert result.returncode == 1 and "no figures" in result.stderr


def add_old_entries(count):
    """Copies of the one entry, named old-0 and so on, each an hour older than the one before."""
    [path] = folder().iterdir()
    entry = json.loads(path.read_text())
    for number in range(count):
        at = int(time.time()) - 3600 * (number + 1)
        entry["run"].update(id=f"old-{number}", submitted_at=at)
        copy = folder() / f"{at * 10 ** 9:016x}-00000000.json"
        copy.write_text(json.dumps(entry))
        os.utime(copy, (at, at))


def test_since(machine):
    machine.cli("run", "--name", "new", "--", "true")
    add_old_entries(3)
    assert [run["id"][:3] for run in runs(machine, "--since", "30min")] == ["new"]
    assert [run["id"] for run in runs(machine, "--since", "2h30m")][:-1] == ["old-1", "old-0"]
    result = machine.cli("history", "--since", "yesterday")
    assert result.returncode == 2 and "--since" in result.stderr and "yesterday" in result.stderr


def test_the_oldest_are_removed_but_a_thousand_stay(machine):
    machine.cli("run", "--", "true")
    add_old_entries(1200)
    draft, foreign = folder() / f"{1:016x}-0.draft", folder() / "notes.json"
    for path in draft, foreign:
        path.touch()
        os.utime(path, (0, 0))
    wait_until(lambda: machine.cli("run", "--", "true") and not draft.exists())
    kept = [run["id"] for run in runs(machine)]
    old = [name for name in kept if name.startswith("old-")]
    assert 1000 <= len(kept) <= 1100 and old == [f"old-{number}" for number in reversed(range(len(old)))]
    assert machine.json("explain", kept[0])["outcome"] == "healthy" and foreign.exists()


def test_bad_files_are_skipped_and_text_stays_text(machine):
    machine.cli("run", "--name", "a\x1b[2J", "--", "true", 'b\x1b[2J"\\\n', os.fsdecode(b"\xff"), "x" * 9000)
    [path] = folder().iterdir()
    entry = json.loads(path.read_text())
    forged = {**entry, "text": ["\x1b[2J", 7], "neighbours": [None] * 99,
              "run": {**entry["run"], "id": "forged", "command": "\x1b[2J",
                      "peak_bytes": 1e300, "gpu_seconds": -1}}
    for number, text in enumerate(["", path.read_text()[:200], "[" * 9999,
                                   json.dumps({**entry, "version": 2}), json.dumps(forged)]):
        (folder() / f"{number:016x}-0.json").write_text(text)
    os.mkfifo(folder() / f"{9:016x}-0.json")
    reboot()
    result = machine.cli("history")
    assert "skipped 5 of the files" in result.stderr and 'true b?[2J"\\? ? xxx' in result.stdout
    assert len(runs(machine)) == 2
    assert "\x1b" not in result.stdout + said(machine, "forged") + said(machine, entry["run"]["id"])


def test_the_default_place_is_below_home(machine, tmp_path):
    for state in "", "relative":
        output(machine.cli("run", "--", "true", env={"XDG_STATE_HOME": state, "HOME": tmp_path}))
    assert len(list(tmp_path.glob(".local/state/gpuquota/history/*.json"))) == 2


@pytest.mark.parametrize("setup, user, reason", [
    ("true", "alice", "No such file"),
    ("true", None, "No such file"),
    ("mkdir /h && mount -t tmpfs -o ro,uid=61001 none /h", "alice", "Read-only"),
    ("mkdir /h && mount -t tmpfs -o size=4k,uid=61001 none /h && echo >/h/filler", "alice", "is full"),
    ("mkdir /h && chown alice /h", None, "not permitted"),
    ("mkdir -p -m 777 /h/.local/state/gpuquota/history", "alice", "this user's alone"),
], ids=["missing", "missing for root", "read-only", "full", "sudo", "another's"])
def test_a_bad_home_fails_no_job_and_history_says_why(host, setup, user, reason):
    host.check(setup)
    result = host.cli("run", "--", "sh", "-c", "exit 3", user=user, env={"HOME": "/h"})
    assert (result.returncode, result.stderr) == (3, "")
    result = host.cli("history", "--json", user=user, env={"HOME": "/h"})
    assert json.loads(output(result)) == {"runs": []} and reason in result.stderr
    assert host.shell("find /h -name '*.json' -o -name '*.draft'").stdout == ""
    assert user or not host.path("/h/.local").exists()
