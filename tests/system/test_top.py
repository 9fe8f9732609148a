"""gpuquota top: as JSON, as plain text, and live in tmux."""

import json
import os
import re
import shlex
import signal
import subprocess
import tempfile

import pytest
from harness import CONTEXT_BYTES, GIB, MIB
from harness.ledger import ledger_path
from harness.machine import hold
from harness.monitoring import AWKWARD_NAME, AWKWARD_SHOWN
from harness.paths import CLI
from harness.process import poll, wait_until

COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Terminal:
    """A shell with job control, in a tmux server of its own."""

    def __init__(self, machine, folder):
        self.tmux = ["tmux", "-u", "-f", "/dev/null", "-S", f"{folder}/socket"]
        shell = [*machine.prefix, "--", "env", "PS1=ready>", "LC_ALL=C.UTF-8", "NO_COLOR=", "dash", "-i"]
        self.do("new-session", "-d", "-x", "140", "-y", "60", shlex.join(shell))
        self.wait_for("ready>")
        self.modes = self.line_modes()

    def do(self, *words):
        return subprocess.run([*self.tmux, *words], check=True, capture_output=True, text=True).stdout

    def ask(self, variable):
        return self.do("display-message", "-p", f"#{{{variable}}}").strip()

    def line_modes(self):
        return subprocess.check_output(["stty", "-g", "-F", self.ask("pane_tty")])

    def start_top(self, before=""):
        self.do("send-keys", f"{before} sh -c 'echo top is $$; exec {CLI} top --interval 0.1'", "Enter")
        self.wait_for("q quit")
        assert self.line_modes() != self.modes and self.ask("cursor_flag") == "0"

    def pid_of_top(self):
        return int(re.findall(r"top is (\d+)", self.do("capture-pane", "-p", "-a"))[-1])

    def wait_for(self, pattern):
        screen = poll(lambda: self.do("capture-pane", "-p"), lambda text: re.search(pattern, text, re.S))
        assert re.search(pattern, screen, re.S), f"no {pattern!r} in:\n{screen}"
        return screen

    def check_restored(self):
        self.wait_for(r"ready>\s*$")
        assert [self.ask(flag) for flag in ("alternate_on", "cursor_flag", "wrap_flag")] == ["0", "1", "1"]
        assert self.line_modes() == self.modes


@pytest.fixture
def terminal(machine):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        terminal = Terminal(machine, folder)
        yield terminal
        terminal.do("kill-server")


def test_json_tells_metered_from_unmetered(machine):
    inside, outside = hold(machine.job("2G"), 100), hold(machine.worker(), 50)
    top = machine.json("top")
    card = top["gpus"][0]
    assert (card["uuid"], card["used_bytes"]) == (machine.gpu()["uuid"], machine.used())
    [unmetered] = card["unmetered"]
    assert (unmetered["pid"], unmetered["used_bytes"]) == (outside, CONTEXT_BYTES + 50 * MIB)
    assert unmetered["certain"] and "harness.repl" in unmetered["command"]
    [quota] = [quota for quota in top["quotas"] if quota["ledger"] == str(ledger_path())]
    assert quota["owner_uid"] == os.geteuid() and machine.quota().items() <= quota.items()
    assert [process["pid"] for process in quota["gpus"][0]["processes"]] == [inside]


def test_inside_a_quota_it_shows_the_real_card(machine):
    outside = hold(machine.worker(), 50)
    card = json.loads(machine.cli("run", "--memory", "1G", "--", CLI, "top", "--json").stdout)["gpus"][0]
    assert card["size_bytes"] == machine.gpu()["heap_size"] and card["unmetered"][0]["pid"] == outside


def test_mig_instances_have_their_own_processes(new_machine):
    machine = new_machine("--mig", "0=4G,4G")
    outside = hold(machine.worker(), 2)
    hold(machine.job("1G"), 2)
    found = [(gpu["index"], gpu["mig_instance"], process["pid"])
             for gpu in machine.json("top")["gpus"] for process in gpu["unmetered"]]
    assert found == [(0, 1, outside)]


def test_plain_text_off_a_terminal(machine):
    inner = [CLI, "run", "--name", "inner", "--memory", "1G", "--"]
    inside = hold(machine.job("2G", name=AWKWARD_NAME, inside=inner), 250)
    outside = hold(machine.worker(), 50)
    text = machine.cli("top").stdout
    assert "\x1b" not in text and text.isascii() and text.count(f" {inside} ") == 1
    assert re.search(rf"^  {re.escape(AWKWARD_SHOWN)} .* 768 MiB +2 GiB .*\n"
                     rf"    inner .* #{{15}}\.{{5}} +768 MiB +1 GiB .*\n      {inside} ", text, re.M)
    assert re.search(rf"^  {outside} unmetered .* 568 MiB .*harness.repl", text, re.M)


def test_ended_quotas_show_only_on_request(machine):
    job = machine.job("1G", name="finished-job")
    hold(job, 2)
    job.finish()
    assert "finished-job" not in machine.cli("top").stdout
    assert re.search(r"finished-job .*520 MiB .*\(ended\)", machine.cli("top", "--all").stdout)


def test_says_when_the_limits_exceed_the_card(new_machine):
    machine = new_machine("--gpus", "6")
    hold(machine.job("10G", name="one"), 2, gpu=5)
    assert "GPU 5 add up" not in machine.cli("top").stdout
    hold(machine.job("10G", name="two"), 2, gpu=5)
    warning = "the limits on GPU 5 add up to 20 GiB, more than its 15.8 GiB"
    assert warning in machine.cli("top").stdout
    top = machine.json("top")
    assert warning in top["warnings"]
    sums = [(gpu["committed_bytes"], gpu["overcommitted"]) for gpu in top["gpus"][4:]]
    assert sums == [(0, False), (20 * GIB, True)]
    doctor = machine.cli("doctor")
    assert doctor.returncode == 0 and re.search(f"warning +capacity +{warning}", doctor.stdout)


def test_an_interval_keeps_printing(machine):
    done = machine.run("sh", "-c", f"{CLI} top --json --interval 0.1 | grep -m 3 '\"time\"'")
    times = [float(number) for number in re.findall(r"[\d.]+", done.stdout)]
    assert len(times) == 3 and times[2] - times[0] >= 0.2


@pytest.mark.parametrize("words, cause", [
    (["--interval", "0"], "from 0.1"), (["--interval", "nan"], "from 0.1"),
    (["--sort", "size"], "must be memory"), (["q"], "too many")])
def test_bad_arguments(machine, words, cause):
    done = machine.cli("top", *words)
    assert done.returncode == 2 and cause in done.stderr


def test_live_history_sorting_scrolling_and_resizing(machine, terminal):
    growing = machine.job("4G", name="aa-job")
    hold(growing, 2)
    hold(machine.job("4G", name="bb-job"), 1000)
    hold(machine.job("4G", name="cc\x1b]0;x\x07漢字"), 500)
    terminal.start_top()
    screen = terminal.wait_for("bb-job.*cc.*aa-job")
    rows = [line for line in screen.splitlines() if re.match(r"  (aa-job|cc\?\]0;x\?漢字)", line)]
    assert rows[0].index("4 GiB") + 2 == rows[1].index("4 GiB"), "wide characters take two cells"
    assert re.search(r"\x1b\[32m■", terminal.do("capture-pane", "-p", "-e"))

    def history_shows_a_rise():
        """The small readings scroll out of sight within seconds, so a slow machine may need another try."""
        terminal.wait_for(r"aa-job[^\n]*▁ ")
        growing("block = cuda.alloc(3500 * MIB)")
        if re.search(r"aa-job[^\n]*▁█+ ", terminal.wait_for(r"aa-job[^\n]*█ .*bb-job")):
            return True
        growing("cuda.free(block)")

    wait_until(history_shows_a_rise)
    terminal.do("send-keys", "r")
    terminal.wait_for("cc.*bb-job.*aa-job")
    terminal.do("send-keys", "s", "s", "s", "s", "r")
    terminal.wait_for("aa-job.*bb-job.*cc.*sort: name")

    terminal.do("resize-window", "-x", "50", "-y", "6")
    terminal.wait_for(r"LIMIT +COM")
    terminal.do("send-keys", "Down")
    terminal.wait_for(r"COM\w*\n  ")
    terminal.do("resize-window", "-x", "1", "-y", "1")
    terminal.do("resize-window", "-x", "300", "-y", "60")
    terminal.wait_for("HISTORY.*GPU 0.*aa-job")


def test_no_color(machine, terminal):
    hold(machine.job("1G", name="aa-job"), 2)
    terminal.start_top("NO_COLOR=1")
    terminal.wait_for("aa-job")
    assert not COLOUR.search(terminal.do("capture-pane", "-p", "-e"))


def test_once_leaves_the_screen_alone(terminal):
    terminal.do("send-keys", f"{CLI} top --once", "Enter")
    terminal.wait_for("GPU 1")
    terminal.check_restored()


def test_every_way_out_restores_the_terminal(terminal):
    terminal.do("send-keys", "ulimit -c 0", "Enter")
    for way in "q", "C-c", "C-\\", signal.SIGTERM, signal.SIGHUP, signal.SIGSEGV:
        terminal.start_top()
        if isinstance(way, str):
            terminal.do("send-keys", way)
        else:
            os.kill(terminal.pid_of_top(), way)
        terminal.check_restored()


def test_ctrl_z_and_back(terminal, tmp_path):
    terminal.start_top()
    stops_again = f"until jobs >{tmp_path}/jobs; grep -q 'tty output' {tmp_path}/jobs; do sleep 0.02; done"
    for number in range(2):
        terminal.do("send-keys", "C-z")
        terminal.check_restored()
        terminal.do("send-keys", f"bg; {stops_again}; echo stopped {number}", "Enter")
        terminal.wait_for(rf"\nstopped {number}\nready>\s*$")
        terminal.check_restored()
        terminal.do("send-keys", "fg", "Enter")
        terminal.wait_for("q quit")
    terminal.do("send-keys", "q")
    terminal.check_restored()
