/* Suspends the process to host memory, and wakes it. docs/design.md has the protocol.
 *
 *   stubs.c         a stub before each of libcuda's functions, which holds or answers calls at the gate
 *   driver_locks.c  notices calls that have no stub, and wait inside libcuda
 *   answers.c       the answers to queries that a checkpointed libcuda cannot give
 *   member.c        the thread that follows the quotas' desired states
 *   idle.c          when an idle process asks to be suspended
 *   obstacles.c     what keeps a process from being suspended
 *   swap.c          the steps of one suspend or wake
 *   descriptors.c   keeps the descriptors that a restore needs
 *   host_copy.c     makes the driver's copy to and from the host faster */
#pragma once
#include "lib/runtime/runtime.h"

extern const struct module suspend_module;

/* Addresses in this range are libcuda's, and get stubs. Set it first. */
void stubs_set_range(uintptr_t start, uintptr_t end);

/* What stands in for one of libcuda's functions, or NULL for any other address. They take no lock. */
void *stub_add(void *function, const char *name);
void *stub_for(void *function);

/* Set once libcuda's symbols and the references to them lead to stubs. */
extern atomic_bool stubs_are_installed;
