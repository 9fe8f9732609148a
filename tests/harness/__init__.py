"""What the tests and the benchmarks share. docs/testing.md says which module does what.

Every worker imports this file, so it holds only constants.
"""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
MS = 1_000_000  # in nanoseconds, the unit of a simulated kernel's length
CONTEXT_BYTES = 518 * MIB
CONTEXT_MIB = CONTEXT_BYTES // MIB
CARD_MIB = 16384 * 63 // 64  # CUDA's total on the default simulated GPU
