/* What the interposed symbols share. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>

#define EXPORT __attribute__((visibility("default")))
#define THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))

/* Set when another copy is the active one: every hook then just passes the call on. */
extern atomic_bool is_bypassed;

/* The next dlsym in the lookup order. */
void *next_dlsym(void *handle, const char *name);

/* For a name in the table of CUDA hooks: its place there, else -1. Safe before libc is ready. */
int hook_named(const char *name);

/* What a lookup of that name should give the program, when the dynamic linker found this. */
void *hook_instead_of(int hook, void *found);

bool is_nvidia_library(const char *path);

/* See deep_binding.c. */
void mend_deep_binding(void);

/* For the library's constructor. They look up the next definitions early, because exec and setuid are called
 * after vfork and in signal handlers, where dlsym is not safe. */
void exec_hooks_init(void);
void setuid_hooks_init(void);
