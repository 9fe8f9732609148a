"""Jobs whose data must survive a suspend."""

from . import CONTEXT_BYTES, MIB
from .process import output, wait_until

FILL = """
    import ctypes, threading
    context = cuda.start({gpu}); kernel = cuda.function(); stream = cuda.stream(); event = cuda.record(stream)
    size = {size}; data = cuda.alloc(size); secret = os.urandom(64)
    for offset in 0, size - 64:
        cuda.write(data + offset, secret)
    def intact():
        return cuda.read(data, 64) == cuda.read(data + size - 64, 64) == secret
    os.getpid()
"""
# For a card of 2 GiB: two such jobs do not fit.
LARGE = 1200 * MIB


def fill(worker, total=CONTEXT_BYTES + 64 * MIB, gpu=0):
    """Makes the worker hold so many bytes in all, and gives it intact(). Returns the PID."""
    return worker(FILL.format(size=total - CONTEXT_BYTES, gpu=gpu))


def suspend(machine, name="q"):
    output(machine.cli("suspend", name))


def resume(machine, name="q"):
    output(machine.cli("resume", name))


def await_state(machine, state, name="q"):
    wait_until(lambda: machine.quota(name)["state"] == state, f"{name} to be {state}")


def await_line(worker, text):
    return wait_until(lambda: [line for line in worker.stderr() if text in line], f"a line with '{text}'")[0]
