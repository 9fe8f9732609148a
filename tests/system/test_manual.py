"""The man pages and completions, read by mandoc and by the three shells themselves."""

import os
import pty
import re
import select
import subprocess
import sys

import pytest
from harness.paths import BUILD_DIR, CLI, ROOT
from harness.process import PLAIN_ENVIRONMENT, TIMEOUT, output, run

COMMANDS = re.findall(r"^  (\w+) ", output(run(CLI, "--help")), re.M)


def flags_of(command):
    return set(re.findall(r"^ {6}(--[a-z-]+)", output(run(CLI, command, "--help")), re.M))


@pytest.fixture(scope="module")
def share(tmp_path_factory):
    folder = tmp_path_factory.mktemp("share")
    output(run(sys.executable, ROOT / "scripts/manual.py", CLI, folder))
    return folder


@pytest.fixture
def options(tmp_path):
    """For a shell whose user has the quota "training" and the file "notes"."""
    variables = {**PLAIN_ENVIRONMENT, "PATH": f"{BUILD_DIR}:/usr/bin:/bin", "HOME": str(tmp_path),
                 "GPUQUOTA_DIR": str(tmp_path / "quotas")}
    output(run(CLI, "run", "--name", "training", "--", "true", env=variables))
    (tmp_path / "notes").touch()
    return {"env": variables, "cwd": tmp_path}


def page(path):
    output(run("mandoc", "-T", "lint", "-W", "warning", path))
    return re.sub(".\b", "", output(run("mandoc", "-T", "ascii", "-O", "width=200", path)))


def test_the_commands_page_has_every_command_and_flag(share):
    sections = dict(re.findall(r"^   (\w+)\n((?:     .*\n|\n)+)", page(share / "man/man1/gpuquota.1"), re.M))
    assert list(sections) == COMMANDS and "run" in COMMANDS
    for command in COMMANDS:
        listed = set(re.findall(r"^ {,7}(--[a-z-]+)", sections[command], re.M))
        assert listed == flags_of(command) | {"--help"}, command


def test_the_config_files_page_has_every_setting(share):
    settings = set(re.findall(r'"(GPUQUOTA_\w+)"', (ROOT / "src/config/settings.c").read_text()))
    assert set(re.findall(r"^ +(GPUQUOTA_\w+)$", page(share / "man/man5/gpuquota.conf.5"), re.M)) == settings


def in_bash(share, line, options):
    script = '. "$0"; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _gpuquota; echo "${COMPREPLY[@]}"'
    file = share / "bash-completion/completions/gpuquota"
    return set(output(run("bash", "-c", script, file, *line.split(" "), **options)).split())


def in_fish(share, line, options):
    file = share / "fish/vendor_completions.d/gpuquota.fish"
    printed = output(run("fish", "--no-config", "-c", f"source {file}; complete -C '{line}'", **options))
    return {row.split("\t")[0] for row in printed.splitlines()}


def in_zsh(share, line, options):
    """zsh completes only on a terminal. Here the key inserts every match, and Enter prints the line."""
    setup = (f"fpath=({share}/zsh/site-functions $fpath); autoload compinit; compinit -u -D; "
             "zle -C all complete-word _generic; "
             "zstyle ':completion:all:*' completer _all_matches _complete; "
             "zstyle ':completion:all:*' insert true; bindkey '^I' all; "
             "show() { print -r -- $BUFFER >line; exit }; zle -N show; bindkey '^T' show")
    (options["cwd"] / ".zshrc").write_text(setup + "\nPS1=ready\n")
    ours, theirs = pty.openpty()
    shell = subprocess.Popen(["setsid", "--ctty", "zsh", "-d"], stdin=theirs, stdout=theirs, stderr=theirs,
                             **options)
    seen = b""
    while b"ready" not in seen:
        assert select.select([ours], [], [], TIMEOUT)[0], seen
        seen += os.read(ours, 4096)
    os.write(ours, f"{line}\t\x14".encode())
    shell.wait(TIMEOUT)
    os.close(ours)
    os.close(theirs)
    return set((options["cwd"] / "line").read_text().split()[line.count(" "):])


@pytest.mark.parametrize("complete", [in_bash, in_fish, in_zsh])
def test_completions(complete, share, options):
    def offered(line):
        return {word.rstrip("=") for word in complete(share, f"gpuquota {line}", options)}

    assert offered("") - {"--help", "--version"} == set(COMMANDS)
    for command in COMMANDS:
        assert offered(f"{command} --") - {"--"} == flags_of(command) | {"--help"}, command
    assert offered("run --compute-policy ") == {"cap", "burst"}
    assert offered("status tr") == {"training"}
    assert "printenv" in offered("run --memory 4G -- printen")
