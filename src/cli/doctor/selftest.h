/* Proves on the real driver that memory is counted and refused.
 *
 * In a quota, a first probe starts with the environment untouched, and shows which ledgers the library joins
 * and what CUDA is told. The allocations are made by a second, in a temporary quota inside those: they are
 * charged to the real quota, but the refusal is the temporary one's, and leaves no trace. It makes no context
 * there, which would take half a gigabyte from a job that is just starting. */
#pragma once

/* Reports its findings. The folder is for the temporary quota. */
void selftest_run(const char *library, const char *folder);
