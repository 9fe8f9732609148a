"""`run` is invisible. Each test with the fixture `prefix` runs once without `run` and once with it, and
expects the same. Tests wait for events, never for a length of time."""

import contextlib
import os
import pty
import re
import resource
import select
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from signal import SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGRTMAX, SIGRTMIN, SIGSTOP, SIGTERM, SIGTSTP

import pytest
from harness.machine import NEW_PID_NAMESPACE
from harness.needs import needs_namespaces
from harness.paths import CLI
from harness.process import TIMEOUT, wait_until

# Prints each signal that it gets. SIGRTMAX is the last to be delivered, so it marks the end of a list.
COUNTER = [sys.executable, "-S", "-c", """import os, signal
caught = signal.valid_signals()
signal.pthread_sigmask(signal.SIG_BLOCK, caught)
os.write(1, b'pid=%d;' % os.getpid())
while True:
    os.write(1, b'got=%d;' % signal.sigwaitinfo(caught).si_signo)
"""]
SLEEPER = ["sh", "-c", 'echo "pid=$$;"; exec sleep 1000']
CATCHABLE = sorted({*range(1, 32), SIGRTMIN} - {SIGKILL, SIGSTOP, SIGCONT})


@pytest.fixture(params=[[], [str(CLI), "run", "--"]], ids=["bare", "run"])
def prefix(request):
    return request.param


def stat_of(pid):
    """The fields after the name: state, parent, group, session, terminal, foreground group and so on."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return ["Z"]


def await_state(pid, states):
    wait_until(lambda: stat_of(pid)[0] in states, f"process {pid} to be in state {states}")


def await_report(process, events):
    return wait_until(lambda: os.waitid(os.P_PID, process.pid, events | os.WNOHANG), "a wait status")


class Reader:
    def __init__(self, fd):
        self.fd, self.unread = fd, ""

    def expect(self, pattern):
        while not (match := re.search(pattern, self.unread)):
            assert select.select([self.fd], [], [], TIMEOUT)[0], f"no {pattern} in {self.unread!r}"
            more = os.read(self.fd, 4096)
            assert more, f"no {pattern} in {self.unread!r}"
            self.unread += more.decode()
        self.unread = self.unread[match.end():]
        return match

    def number(self, name):
        return int(self.expect(rf"{name}=(\d+);")[1])

    def signals_until_marker(self, pid):
        os.kill(pid, SIGRTMAX)
        return [number for number in iter(lambda: self.number("got"), SIGRTMAX) if number != SIGCONT]


@pytest.fixture
def started():
    """The PIDs to kill after the test."""
    handles = []
    yield lambda pid: handles.append(os.pidfd_open(pid)) or pid
    for handle in handles:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(handle, SIGKILL)
        os.close(handle)


@pytest.fixture
def launch(started):
    """Starts a command in a process group of its own. Gives the process, its output and the command's PID."""
    def start(*command, leader=os.setpgrp):
        process = subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=leader)
        started(process.pid)
        reader = Reader(process.stdout.fileno())
        return process, reader, started(reader.number("pid"))
    return start


class Terminal(Reader):
    """An interactive bash on a pseudo-terminal."""

    def __init__(self, started):
        ours, theirs = pty.openpty()
        super().__init__(ours)
        self.started = started
        self.shell = subprocess.Popen(["setsid", "--ctty", "bash", "--norc", "--noediting", "+o", "history"],
                                      stdin=theirs, stdout=theirs, stderr=theirs,
                                      env={**os.environ, "PS1": "status=$?;", "LC_ALL": "C"})
        started(self.shell.pid)
        os.close(theirs)
        self.number("status")

    def type(self, text):
        os.write(self.fd, text.encode())

    def start(self, *command, ending=""):
        """Gives the job's PID as the shell knows it, and the command's."""
        self.type(shlex.join(command) + ending + "\n")
        pid = self.started(self.number("pid"))
        return os.tcgetpgrp(self.fd), pid

    def foreground(self, job, pid):
        self.type("fg\n")
        wait_until(lambda: os.tcgetpgrp(self.fd) == job)
        await_state(pid, "RS")


@pytest.fixture
def terminal(started):
    return Terminal(started)


@contextlib.contextmanager
def held_back(wrapper, pid):
    """Stops `run` until the command has taken a signal. A copy from `run` could otherwise merge with it."""
    if wrapper != pid:
        os.kill(wrapper, SIGSTOP)
        await_state(wrapper, "T")
    yield
    os.kill(wrapper, SIGCONT)


@pytest.mark.parametrize("leader", [os.setpgrp, os.setsid])
def test_each_signal_to_the_process_or_the_group_arrives_once(prefix, launch, leader):
    process, reader, pid = launch(*prefix, *COUNTER, leader=leader)
    for number in CATCHABLE:
        os.kill(process.pid, number)
        assert reader.number("got") == number
        assert reader.signals_until_marker(process.pid) == []
        os.killpg(process.pid, number)
        assert reader.signals_until_marker(process.pid) == [number]


@pytest.mark.parametrize("number", [SIGINT, SIGTERM, SIGHUP, signal.SIGUSR1])
def test_a_group_signal_is_not_repeated_after_the_handler_has_begun(prefix, launch, number):
    process, reader, pid = launch(*prefix, *COUNTER)
    with held_back(process.pid, pid):
        os.killpg(process.pid, number)
        assert reader.number("got") == number
    assert reader.signals_until_marker(process.pid) == []


def test_a_signal_to_run_and_then_to_the_group_arrives_once(launch):
    """timeout(1) does this. Without `run`, the two merge in the command."""
    process, reader, pid = launch(CLI, "run", *COUNTER)
    with held_back(process.pid, pid):
        os.kill(process.pid, SIGTERM)
        os.killpg(process.pid, SIGTERM)
        assert reader.number("got") == SIGTERM
    assert reader.signals_until_marker(process.pid) == []


def test_real_time_signals_are_all_queued(prefix, launch):
    process, reader, pid = launch(*prefix, *COUNTER)
    with held_back(process.pid, pid):
        for send in [os.kill, os.killpg, os.kill, os.kill, os.killpg]:
            send(process.pid, SIGRTMIN)
    assert reader.signals_until_marker(process.pid) == [SIGRTMIN] * 5


def test_a_group_signal_reaches_a_command_that_calls_setpgid(prefix, launch):
    process, reader, pid = launch(*prefix, *COUNTER[:-1], "import os; os.setpgid(0, 0)\n" + COUNTER[-1])
    os.killpg(process.pid, SIGTERM)
    assert reader.signals_until_marker(process.pid) == [SIGTERM]
    os.killpg(process.pid, SIGKILL)
    await_state(pid, "Z")


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [SIGKILL, SIGTERM, SIGINT, signal.SIGBUS])
def test_a_fatal_signal_ends_the_command(prefix, launch, send, number):
    process, reader, pid = launch("prlimit", "--core=0", *prefix, *SLEEPER)
    send(process.pid, number)
    assert process.wait(TIMEOUT) == -number
    assert process.stdout.read().strip() == b""  # nobody keeps the pipe open
    await_state(pid, "Z")


@pytest.mark.parametrize("stopper", [None, os.killpg])
def test_sigkill_ends_the_command_but_not_its_children(prefix, launch, started, stopper):
    process, reader, pid = launch(*prefix, "sh", "-c", 'echo "pid=$$;"; setsid "$@" & wait', "sh", *COUNTER)
    child = started(reader.number("pid"))
    if stopper:
        stopper(process.pid, SIGSTOP)
        await_state(pid, "T")
    process.kill()
    await_state(pid, "Z")
    assert reader.signals_until_marker(child) == []


@pytest.mark.parametrize("target", ["process", "group", "command"])
@pytest.mark.parametrize("number", [SIGTSTP, SIGSTOP])
@pytest.mark.parametrize("waker", ["process", "group", "command"])
def test_the_parent_sees_the_command_stop_and_continue(prefix, launch, target, number, waker):
    process, reader, pid = launch(*prefix, *SLEEPER)
    targets = {"process": process.pid, "group": -process.pid, "command": pid}
    if prefix and number == SIGSTOP and (target, waker) == ("process", "command"):
        waker = "process"  # SIGSTOP cannot be forwarded, so the command never stopped
    for _ in range(3):
        os.kill(targets[target], number)
        assert await_report(process, os.WSTOPPED).si_status == number
        if (target, number) != ("process", SIGSTOP):
            await_state(pid, "T")
        os.kill(targets[waker], SIGCONT)
        assert await_report(process, os.WCONTINUED | os.WSTOPPED).si_code == os.CLD_CONTINUED
        await_state(pid, "RS")
        await_state(process.pid, "S")  # until it has run again, a stop signal would stop `run` itself
    process.terminate()
    assert process.wait(TIMEOUT) == -SIGTERM


def test_a_stopped_command_can_be_killed(prefix, launch):
    process, reader, pid = launch(*prefix, *SLEEPER)
    os.kill(pid, SIGSTOP)
    await_report(process, os.WSTOPPED)
    os.kill(pid, SIGKILL)
    assert process.wait(TIMEOUT) == -SIGKILL


@pytest.mark.parametrize("key, number", [("\x03", SIGINT), ("\x1c", signal.SIGQUIT), ("\x1a", SIGTSTP)])
def test_a_key_signals_once_and_a_handler_keeps_the_job_in_the_foreground(prefix, terminal, key, number):
    job, pid = terminal.start(*prefix, *COUNTER)
    terminal.type(key)
    assert terminal.number("got") == number
    assert terminal.signals_until_marker(job) == []
    assert os.tcgetpgrp(terminal.fd) == job and "Stopped" not in terminal.unread


def test_ctrl_c_ends_a_shell_loop(prefix, terminal):
    terminal.type(f"for i in 1 2; do {shlex.join(prefix + SLEEPER)}; done\n")
    terminal.started(terminal.number("pid"))
    terminal.type("\x03")
    assert terminal.number("status") == 128 + SIGINT


def test_ctrl_z_bg_and_fg(prefix, terminal):
    job, pid = terminal.start(*prefix, "sh", "-c", 'echo "pid=$$;"; read code; exit $code')
    terminal.type("\x1a")
    assert terminal.number("status") == 128 + SIGTSTP
    await_state(pid, "T")
    terminal.type("bg; wait %1\n")  # it reads the terminal, and so stops again
    assert terminal.number("status") == 128 + signal.SIGTTIN
    terminal.foreground(job, pid)
    terminal.type("7\n")
    assert terminal.number("status") == 7


def test_the_shell_reports_a_stop_only_after_the_handler(prefix, terminal):
    job, pid = terminal.start(*prefix, sys.executable, "-S", "-c", """import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])
print('pid=%d;' % os.getpid()); signal.sigwait([signal.SIGTSTP]); print('saving=%d;' % 1)
print('read=%s;' % input()); os.kill(os.getpid(), signal.SIGSTOP); os._exit(7)""")
    terminal.type("\x1a")
    terminal.number("saving")
    terminal.type("5\n")
    assert terminal.number("read") == 5
    assert terminal.number("status") == 128 + SIGSTOP
    terminal.type("fg\n")
    assert terminal.number("status") == 7


def test_kill_stop_of_the_job_and_fg(prefix, terminal):
    job, pid = terminal.start(*prefix, *COUNTER)
    os.killpg(job, SIGSTOP)
    assert terminal.number("status") == 128 + SIGSTOP
    await_state(pid, "T")
    terminal.foreground(job, pid)
    assert terminal.signals_until_marker(job) == []
    os.kill(pid, SIGKILL)
    assert terminal.number("status") == 128 + SIGKILL


def test_ctrl_z_stops_a_command_that_makes_its_own_group(prefix, terminal):
    job, pid = terminal.start(*prefix, "timeout", "1000", *SLEEPER)
    terminal.type("\x1a")
    terminal.expect("Stopped")
    await_state(pid, "T")
    terminal.foreground(job, pid)
    terminal.type("\x03")
    await_state(pid, "Z")


@pytest.mark.parametrize("inside, expected", [([], [SIGHUP]), (["setsid"], [])])
def test_hang_up(prefix, terminal, tmp_path, inside, expected):
    os.mkfifo(tmp_path / "out")
    terminal.type(shlex.join([*prefix, *inside, *COUNTER]) + f' >{tmp_path}/out & echo "job=$!;"\n')
    job = terminal.number("job")
    with open(tmp_path / "out") as out:
        reader = Reader(out.fileno())
        pid = terminal.started(reader.number("pid"))
        os.close(terminal.fd)
        terminal.shell.wait(TIMEOUT)
        assert reader.signals_until_marker(job if prefix else pid) == expected


def test_hang_up_of_the_sessions_leader(prefix, started):
    """As under ssh -t. Only the leader is signalled."""
    ours, theirs = pty.openpty()
    process = subprocess.Popen(["setsid", "--ctty", *prefix, *COUNTER], stdin=theirs, stdout=subprocess.PIPE)
    started(process.pid)
    os.close(theirs)
    reader = Reader(process.stdout.fileno())
    started(reader.number("pid"))
    os.close(ours)
    assert reader.signals_until_marker(process.pid) == [SIGHUP]


@pytest.mark.parametrize("number", [SIGTERM, SIGKILL])
@pytest.mark.parametrize("script", [[], ["sh", "-c", '"$@"; :', "sh"]], ids=["leader", "member"])
def test_a_command_behind_setsid_survives_its_old_group(prefix, launch, number, script):
    process, reader, pid = launch(*script, *prefix, "setsid", *COUNTER)
    keeper = int(stat_of(pid)[1])
    os.killpg(process.pid, number)
    if prefix and number == SIGKILL:  # the keeper has acted by the time that it next restores the link
        [link] = Path(os.environ["GPUQUOTA_DIR"]).glob("*.so")
        link.unlink()
        wait_until(link.exists)
        assert stat_of(keeper)[0] != "Z"
    assert reader.signals_until_marker(int(stat_of(keeper)[1]) if prefix and number != SIGKILL else pid) == []


def test_the_command_inherits_what_run_was_given(prefix, tmp_path):
    def unusual():
        for number in signal.SIGCHLD, signal.SIGBUS, SIGHUP, SIGTSTP:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, SIGCONT])
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 200))
        resource.setrlimit(resource.RLIMIT_CORE, (12345, 12345))
        os.umask(0o27)
        os.nice(3)
        os.dup2(1, 50)
        os.close(0)

    def state(*words):
        code = """import os, re
print(re.findall(r'(?:Sig[BIP]|ShdPnd|Umask|NoNew).*', open('/proc/self/status').read()), os.nice(0),
      open('/proc/self/limits').read(), os.listdir('/proc/self/fd'), os.getcwd(), os.getpgrp(), os.getsid(0),
      repr(open(f'/proc/self/task/{os.getpid()}/stat').read().split()[6:8]))"""
        return subprocess.check_output([*words, sys.executable, "-S", "-c", code], preexec_fn=unusual,
                                       close_fds=False, cwd=tmp_path, text=True, timeout=TIMEOUT)
    assert state(*prefix) == state() and "'50'" in state()


def test_systemds_variables_name_the_command(prefix):
    shown = subprocess.check_output(
        ["sh", "-c", 'LISTEN_PID=$$ WATCHDOG_PID=$$ OTHER_PID=1 exec "$@"', "sh", *prefix,
         "sh", "-c", "echo $$ $LISTEN_PID $WATCHDOG_PID $OTHER_PID"], timeout=TIMEOUT)
    pid, *named = shown.split()
    assert named == [pid, pid, b"1"]


def test_the_peer_sees_a_pipe_close_when_the_command_closes_it(prefix, started):
    process = subprocess.Popen([*prefix, "sh", "-c", "exec sleep 1000 <&- >&-"], stdin=subprocess.PIPE,
                               stdout=subprocess.PIPE)
    started(process.pid)
    assert select.select([process.stdout], [], [], TIMEOUT)[0] and process.stdout.read() == b""
    poller = select.poll()
    poller.register(process.stdin, 0)
    assert poller.poll(TIMEOUT * 1000) == [(process.stdin.fileno(), select.POLLERR)]


def test_the_commands_processor_time_is_the_callers_to_see(prefix):
    process = subprocess.Popen([*prefix, sys.executable, "-S", "-c",
                                "import time\nwhile time.process_time() < 0.2: pass"])
    usage = os.wait4(process.pid, 0)[2]
    assert usage.ru_utime + usage.ru_stime >= 0.19


@needs_namespaces
def test_as_pid_1_signals_arrive_once():
    process = subprocess.Popen([*NEW_PID_NAMESPACE, "setsid", CLI, "run", *COUNTER], stdout=subprocess.PIPE)
    try:
        reader = Reader(process.stdout.fileno())
        reader.number("pid")
        init = int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())
        for send in os.kill, os.killpg:
            send(init, SIGTERM)
            assert reader.signals_until_marker(init) == [SIGTERM]
    finally:
        process.kill()
