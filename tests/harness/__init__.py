"""Helpers for tests on the simulated machine.

`machine` is for the test itself. `cuda`, `nvml` and `rm` are for the processes that it starts there.
"""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
CONTEXT_BYTES = 518 * MIB
