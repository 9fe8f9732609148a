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

/* Changes the address that the library's symbol table gives for the name. */
void patch_symbol(void *library, const char *name, void *target);

/* For the library's constructor. They look up the next definitions early, because exec and setuid are called
 * after vfork and in signal handlers, where dlsym is not safe. */
void exec_hooks_init(void);
void stderr_hooks_init(void);
void setuid_hooks_init(void);

/* For the library's constructor too. */
void dlsym_hooks_init(void);
void ioctl_hook_init(void);
