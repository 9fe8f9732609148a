/* Declarations shared by the hooks. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>

#define EXPORT __attribute__((visibility("default")))
#define THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))

/* Set when another copy is the active one: every hook then just passes the call on. */
extern atomic_bool is_bypassed;

/* The next dlsym in the lookup order. */
void *next_dlsym(void *handle, const char *name);

/* The name's index in cuda_hooks.def, or -1. Safe before libc is ready. */
int cuda_hook_index(const char *name);

/* What a lookup of the hook's name returns to the program, given what the dynamic linker found. */
void *cuda_hook_replace(int hook, void *found);

/* libc's own dlsym, for musl, which has no dlvsym to find it with. */
void *musl_dlsym(void);

bool is_nvidia_library(const char *path);

/* Patches the GOT of the objects loaded since the last call; see got_patch.c. */
void got_patch_new_objects(void);

/* For the library's constructor. They look up the next definitions early, because exec and setuid are called
 * after vfork and in signal handlers, where dlsym is not safe. */
void exec_hooks_init(void);
void setuid_hooks_init(void);
