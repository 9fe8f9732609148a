/* Chooses where the dlsym and dlopen hooks of trampoline.S jump. A sanitizer's runtime calls dlsym before
 * libc's string functions work, so the path for names that we do not hook uses none of them. */
#include <dlfcn.h>
#include <string.h>

#include "lib/hooks/hooks.h"
#include "nvidia/cuda.h"
#include "util/str.h"

#pragma weak dlvsym /* see musl.c */

#if defined(__x86_64__)
#define FIRST_DLSYM_VERSION "GLIBC_2.2.5"
#else
#define FIRST_DLSYM_VERSION "GLIBC_2.17"
#endif

struct dlsym_arguments {
    void *handle;
    const char *name;
};

struct dlopen_arguments {
    const char *file;
    int flags;
};

typedef void *dlsym_function(void *handle, const char *name);

void *choose_dlsym(const struct dlsym_arguments *arguments);
void *choose_dlopen(struct dlopen_arguments *arguments);

static atomic_bool saw_deepbind;

static dlsym_function *find_next_dlsym(void)
{
    dlsym_function *next = __atomic_load_n(&cuda_dlsym, __ATOMIC_RELAXED);
    if (!next) {
        dlsym_function *libc_dlsym = dlvsym ? dlvsym(RTLD_NEXT, "dlsym", FIRST_DLSYM_VERSION) : musl_dlsym();
        next = libc_dlsym(RTLD_NEXT, "dlsym"); /* another preload's, if there is one */
        __atomic_store_n(&cuda_dlsym, next, __ATOMIC_RELAXED);
    }
    return next;
}

void *next_dlsym(void *handle, const char *name)
{
    /* Volatile, so that this is no tail call and RTLD_NEXT counts from this library. */
    void *volatile symbol = find_next_dlsym()(handle, name);
    return symbol;
}

static void *dlsym_for_hook(void *handle, const char *name)
{
    void *found = next_dlsym(handle, name);
    if (!found)
        return NULL;
    void *chosen = cuda_hook_replace(cuda_hook_index(name), found);
    if (!chosen)
        return next_dlsym(RTLD_NEXT, name); /* fails, and leaves the usual message */
    dlerror();
    return chosen;
}

void *choose_dlsym(const struct dlsym_arguments *arguments)
{
    dlsym_function *next = find_next_dlsym();
    if (is_bypassed)
        return next;
    if (saw_deepbind)
        got_patch_new_objects();
    bool is_ours = arguments->handle != RTLD_NEXT && arguments->name && cuda_hook_index(arguments->name) >= 0;
    return is_ours ? dlsym_for_hook : next;
}

bool is_nvidia_library(const char *path)
{
    static const char *const prefixes[] = {"libcuda.so",     "libnvidia-",  "libGLX_nvidia.",
                                           "libEGL_nvidia.", "libnvcuvid.", "libnvoptix."};
    const char *slash = strrchr(path, '/');
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (str_starts_with(slash ? slash + 1 : path, prefixes[i]))
            return true;
    return false;
}

/* With RTLD_DEEPBIND a library binds to libc's ioctl, which bypasses the quota. */
void *choose_dlopen(struct dlopen_arguments *arguments)
{
    static void *_Atomic next;
    if (!next)
        next = next_dlsym(RTLD_NEXT, "dlopen");
    if (arguments->flags & RTLD_DEEPBIND && arguments->file) {
        if (is_nvidia_library(arguments->file))
            arguments->flags &= ~RTLD_DEEPBIND;
        else
            saw_deepbind = true;
    }
    return next;
}
