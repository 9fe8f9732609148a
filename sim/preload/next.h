/* libgpusim.so puts the simulated driver where libc would reach the real one. */
#pragma once

/* Fortification would turn the functions defined here into inline wrappers. */
#undef _FORTIFY_SOURCE

#include "../kernel/kernel.h"

#include <dlfcn.h>
#include <limits.h>

/* The definition of `name` that this library hides. */
#define NEXT(name)                                               \
    __extension__({                                              \
        static __typeof__(&(name)) _Atomic next;                 \
        if (!next)                                               \
            next = (__typeof__(&(name)))dlsym(RTLD_NEXT, #name); \
        (__typeof__(&(name)))next;                               \
    })

#define REDIRECTED(path) gpusim_redirect(path, __builtin_alloca(PATH_MAX))
