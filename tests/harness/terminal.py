"""A real terminal: a shell with job control, in a tmux server of its own."""

import re
import shlex
import subprocess
import tempfile

from .paths import CLI
from .process import poll

COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Terminal:
    """Use it in a `with` block. `prefix` is a command that runs the shell, and `cli` is gpuquota there."""

    def __init__(self, prefix, cli=CLI):
        self.cli, self.folder = cli, tempfile.TemporaryDirectory(dir="/tmp")  # a socket's path must be short
        self.tmux = ["tmux", "-u", "-f", "/dev/null", "-S", f"{self.folder.name}/socket"]
        shell = [*prefix, "env", "PS1=ready>", "LC_ALL=C.UTF-8", "NO_COLOR=", "dash", "-i"]
        self.do("new-session", "-d", "-x", "140", "-y", "60", shlex.join(shell))
        self.wait_for("ready>")
        self.modes = self.line_modes()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.do("kill-server")
        self.folder.cleanup()

    def do(self, *words):
        return subprocess.run([*self.tmux, *words], check=True, capture_output=True, text=True).stdout

    def press(self, *keys):
        """A word that is not the name of a key is typed."""
        self.do("send-keys", *keys)

    def resize(self, columns, rows):
        self.do("resize-window", "-x", str(columns), "-y", str(rows))

    def highlighted(self):
        """The first line in reverse video."""
        found = re.search(r"\x1b\[7m(.*)", self.do("capture-pane", "-p", "-e"))
        return COLOUR.sub("", found[1]) if found else ""

    def ask(self, variable):
        return self.do("display-message", "-p", f"#{{{variable}}}").strip()

    def line_modes(self):
        return subprocess.check_output(["stty", "-g", "-F", self.ask("pane_tty")])

    def start_top(self, before="", interval=0.1):
        self.press(f"{before} sh -c 'echo top is $$; exec {self.cli} top --interval {interval}'", "Enter")
        self.wait_for("q quit")
        assert self.line_modes() != self.modes and self.ask("cursor_flag") == "0"

    def pid_of_top(self):
        return int(re.findall(r"top is (\d+)", self.do("capture-pane", "-p", "-a"))[-1])

    def wait_for(self, pattern):
        screen = poll(lambda: self.do("capture-pane", "-p"), lambda text: re.search(pattern, text, re.S))
        assert re.search(pattern, screen, re.S), f"no {pattern!r} in:\n{screen.rstrip()}"
        return screen

    def check_restored(self):
        self.wait_for(r"ready>\s*$")
        assert [self.ask(flag) for flag in ("alternate_on", "cursor_flag", "wrap_flag")] == ["0", "1", "1"]
        assert self.line_modes() == self.modes
