"""No slip on the command line loses a file or a limit, and every output is replaced whole."""

import json
import os
import shutil
import stat
import subprocess

import pytest
from harness.paths import CLI, LIBRARY
from harness.process import TIMEOUT, output, run

FILES = {"train.sh": "#!/bin/sh\necho ran\n", "train.py": "print('ran')\n", "config.yaml": "rate: 3\n",
         "config.json": '{"rate": 3}\n', "script.json": "#!/bin/sh\necho ran\n"}


@pytest.fixture
def folder(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("work")
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "train.sh").chmod(0o755)
    (tmp_path / "link.json").symlink_to("train.py")
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def shell(folder, script):
    """`gpuquota` is the built program."""
    return run("bash", "-c", script, cwd=folder, env={**os.environ, "PATH": f"{CLI.parent}:/usr/bin:/bin"})


@pytest.mark.parametrize("words, cause", [
    ("--report --profile ./train.sh config.yaml", "is a program"),
    ("--profile train.py -- echo ran", "did not write it"),
    ("--report=config.yaml echo ran", "did not write it"),
    ("--report=link.json echo ran", "did not write it"),
    ("--profile script.json echo ran", "is a program"),
    ("--profile config.json echo ./config.json", "one of its inputs"),
    ("--report=config.json echo --config=config.json", "one of its inputs"),
    ("--report=config.json cat <config.json", "one of its inputs"),
    ("--memory 9=1G --report=config.json --profile=new.json -- echo ran", "GPU"),
    ("--name $UNSET --memory=2G -- echo ran", "--name needs a value"),
    ("--name $UNSET -- echo ran", "--name needs a value"),
    ("--profile -- echo ran", "--profile needs a value"),
    ("--prof --report echo ran", "--profile needs a value"),
    ("--profile '' echo ran", "--profile needs a value"),
    ("--memory", "--memory needs a value"),
    ("--compute", "--compute needs a value"),
    ("--comp 3 echo ran", "several options"),
    ("--name '' echo ran", "--name is empty"),
])
def test_a_slip_runs_nothing_and_changes_no_file(machine, folder, words, cause):
    before = contents(folder)
    result = machine.run("bash", "-c", f"{CLI} run {words}", cwd=folder)
    assert (result.returncode, result.stdout) == (125, "") and cause in result.stderr
    assert contents(folder) == before


@pytest.mark.parametrize("words, option", [
    ("top --dir --json", "--dir"), ("top --pod-logs=", "--pod-logs"), ("metrics --listen=", "--listen"),
    ("cdi --output --on-stop", "--output"), ("cdi --output ''", "--output"),
    ("set q --memory --", "--memory"), ("doctor --timeout -h", "--timeout"), ("status --json=yes", "--json")])
def test_every_subcommand_names_the_option_with_the_missing_value(folder, words, option):
    result = shell(folder, f"gpuquota {words}")
    assert (result.returncode, result.stdout) == (2, "") and option in result.stderr


@pytest.mark.parametrize("words, written", [
    ("--profile out.json -- true", "out.json"), ("--pro out true", "out"), ("--r=-- true", "--"),
    ("--profile -o.json true --profile x", "-o.json"), ("--name=--x --rep=config.json true", "config.json")])
def test_released_spellings_still_work(folder, words, written):
    for _ in range(2):  # the second run replaces the first one's file
        output(shell(folder, f"gpuquota run {words}"))
        assert json.loads((folder / written).read_text()).keys() & {"traceEvents", "ledger"}
    assert set(contents(folder)) == {*FILES, "link.json", written}


@pytest.mark.parametrize("command, released", [
    ("run", "memory=1G compute=5 compute-policy=cap name=q report profile=p"),
    ("set", "memory=1G compute=5 compute-policy=cap reset-peak json"),
    ("prepare", "memory=1G compute=5 compute-policy=cap"),
    ("top", "once json interval=1 sort=gpu all dir=/ pod-logs=/"),
    ("metrics", "json listen=1 hami-names dir=/ pod-logs=/"), ("doctor", "json timeout=1"),
    ("cdi", "memory=1G compute=5 output=x on-create=x on-stop"), ("bake", "clear json"), ("status", "json")])
def test_no_new_option_makes_a_released_abbreviation_ambiguous(command, released):
    options = [word.partition("=") for word in released.split()]
    for name, equals, value in options:
        for prefix in (name[:length] for length in range(1, len(name) + 1)):
            if prefix == name or sum(other.startswith(prefix) for other, _, _ in options) == 1:
                assert output(run(CLI, command, f"--{prefix}{equals}{value}", "-h")).startswith("Usage")


def test_every_output_is_written_in_the_format_of_its_name(folder):
    for _ in range(2):
        output(shell(folder, "gpuquota run --profile a.htm --profile b.HTML --profile c --report=d "
                             "--report=e true a.htm c d"))
    assert all((folder / name).read_text().startswith("<!DOCTYPE html>") for name in ("a.htm", "b.HTML"))
    assert "traceEvents" in json.loads((folder / "c").read_text())
    assert all(json.loads((folder / name).read_text())["exit_code"] == 0 for name in "de")


def test_the_old_file_stays_until_the_new_one_is_complete(folder):
    (folder / "config.json").chmod(0o640)
    before = contents(folder)
    seen = output(shell(folder, "gpuquota run --report=config.json sh -c 'cat c*.json'"))
    assert seen == FILES["config.json"]
    assert json.loads((folder / "config.json").read_text())["exit_code"] == 0
    assert stat.S_IMODE((folder / "config.json").stat().st_mode) == 0o640
    assert contents(folder).keys() == before.keys()


@pytest.mark.parametrize("command, status", [("prlimit --pid $0 --fsize=10", 125), ("kill -KILL $0", -9)])
def test_a_failed_write_or_a_killed_run_leaves_the_old_file(folder, command, status):
    before = contents(folder)
    result = shell(folder, f"exec gpuquota run --report=config.json sh -c '{command}' $$")
    assert result.returncode == status and contents(folder) == before


def test_a_file_that_the_command_has_written_meanwhile_is_kept(folder):
    result = shell(folder, "gpuquota run --report=result.json sh -c 'echo 42 >result.json'")
    assert result.returncode == 125 and "meanwhile" in result.stderr
    assert (folder / "result.json").read_text() == "42\n"


def test_links_pipes_and_standard_output_are_written_through(folder):
    (folder / "sub").mkdir()
    (folder / "sub/latest").symlink_to("../new.json")
    output(shell(folder, "gpuquota run --report=sub/latest true"))
    assert (folder / "sub/latest").is_symlink() and "ledger" in json.loads((folder / "new.json").read_text())
    for script in ("gpuquota run --report=/dev/stdout echo first",
                   "gpuquota run --report=/dev/stdout echo first >log; cat log",
                   "gpuquota run --report=>(cat) echo first",
                   "mkfifo fifo; cat fifo & gpuquota run --report=fifo echo first; wait"):
        first, report = output(shell(folder, script)).split("\n", 1)
        assert first == "first" and "ledger" in json.loads(report), script


@pytest.mark.parametrize("closing", ["2>&-", ">&- 2>&-", "<&- >&- 2>&-"])
def test_no_message_lands_in_an_output_when_standard_streams_are_closed(folder, closing):
    assert shell(folder, f"gpuquota run --report --report=r.json -- nosuch {closing}").returncode == 127
    assert json.loads((folder / "r.json").read_text())["exit_code"] == 127
    assert shell(folder, f"gpuquota run -- test -e /proc/self/fd/2 {closing}").returncode == 1


def test_cdi_keeps_the_spec_of_other_devices_and_follows_links(folder):
    theirs = '{"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu"}'
    (folder / "nvidia.json").write_text(theirs)
    assert "other devices" in shell(folder, "gpuquota cdi --output nvidia.json").stderr
    assert (folder / "nvidia.json").read_text() == theirs
    output(shell(folder, "ln -s real.json ours.json; gpuquota cdi --output ours.json --output second.json"))
    assert (folder / "ours.json").is_symlink()
    assert (folder / "real.json").read_text() == (folder / "second.json").read_text() != ""


def test_bake_leaves_the_library_whole_if_it_cannot_write(folder):
    shutil.copy(LIBRARY, folder / "copy.so")
    before = contents(folder)
    result = shell(folder, "ulimit -f 8; gpuquota bake copy.so GPUQUOTA_MODE=warn")
    assert result.returncode == 1 and "too large" in result.stderr and contents(folder) == before


@pytest.mark.parametrize("word, meant", [
    ("stauts", "status"), ("stat", "status"), ("rnu", "run"), ("docter", "doctor"), ("device", "devices"),
    ("pause", None), ("ps", None), ("report", None), ("prepar", None), ("stop", None),
    ("get", None), ("", None)])
def test_only_a_near_listed_subcommand_is_suggested(word, meant):
    result = subprocess.run([CLI, word], capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 2
    assert f"did you mean {meant}?" in result.stderr if meant else "mean" not in result.stderr
