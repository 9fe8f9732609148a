/* libgpusim.so puts the simulated driver where libc would reach the real one. */
#pragma once

/* Fortification would turn the functions defined here into inline wrappers. */
#undef _FORTIFY_SOURCE

#include "../kernel/kernel.h"

#include <dlfcn.h>
#include <limits.h>

/* The definition of `name` that this library hides, or NULL. */
#define NEXT(name)                          \
    __extension__({                         \
        static void *_Atomic next;          \
        static _Atomic bool looked_up;      \
        if (!looked_up) {                   \
            next = dlsym(RTLD_NEXT, #name); \
            looked_up = true;               \
        }                                   \
        (__typeof__(&(name)))(void *)next;  \
    })

#define REDIRECTED(path) gpusim_redirect(path, __builtin_alloca(PATH_MAX))
