/* Declarations shared by the hooks. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>

#include "lib/runtime/runtime.h"

#define EXPORT __attribute__((visibility("default")))

/* Set when another copy is the active one: every hook then just passes the call on. */
extern atomic_bool is_bypassed;

/* The next dlsym in the lookup order. */
void *next_dlsym(void *handle, const char *name);

/* The address of the next dlmopen. */
void *next_dlmopen(void);

/* libc's own dlsym, whatever other preloads define. */
void *libc_dlsym(void *handle, const char *name);

/* The name's index in cuda_hooks.def, or -1. Safe before libc is ready. */
int cuda_hook_index(const char *name);
extern const int cuda_hook_count;

/* What a lookup of the hook's name returns to the program, given what the dynamic linker found. */
void *cuda_hook_replace(int hook, void *found);

/* Makes libcuda's own symbol for the hook lead to the hook, if libcuda is loaded. */
void cuda_hook_redirect(int hook);

/* libc's own dlsym, for musl, which has no dladdr1 to find it with. */
void *musl_dlsym(void);

bool is_nvidia_library(const char *path);

/* Patches the GOT of the objects loaded since the last call; see got_patch.c. The handle is that of any
 * object in the namespace, or NULL for the main one. */
void got_patch_new_objects(void *handle, long namespace);

/* Rebinds to their stubs the references that lead straight to libcuda. */
void got_patch_for_gate(void);

/* Puts a stub before each of libcuda's functions, if it is loaded and that has not been done. Call it before
 * anything is looked up there. */
void gate_install(void);

/* Whether a name is of the form cuXxx. Safe before libc is ready. */
static inline bool is_cuda_function(const char *name)
{
    return name[0] == 'c' && name[1] == 'u' && name[2] >= 'A' && name[2] <= 'Z';
}

/* For the library's constructor. They look up the next definitions early, because exec and setuid are called
 * after vfork and in signal handlers, where dlsym is not safe. */
void exec_hooks_init(void);
void stderr_hooks_init(void);
void setuid_hooks_init(void);

/* For the library's constructor too. */
void dlsym_hooks_init(void);
void ioctl_hook_init(void);
