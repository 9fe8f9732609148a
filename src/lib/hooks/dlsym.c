/* Chooses where the hooks of trampoline.S jump: dlsym, dlvsym, dlopen and dlmopen. A sanitizer's runtime
 * calls them before libc's string functions work, so the path for names that we do not hook uses none of
 * those. */
#include <dlfcn.h>
#include <string.h>

#include "lib/hooks/hooks.h"
#include "nvidia/cuda.h"
#include "util/dynamic_section.h"
#include "util/str.h"

#pragma weak dladdr1 /* see musl.c */

struct lookup {
    void *handle;
    const char *name;
};

struct load {
    const char *file;
    int flags;
};

struct namespace_load {
    Lmid_t namespace;
    struct load load;
};

typedef void *dlsym_function(void *handle, const char *name);

void *choose_dlsym(const struct lookup *lookup);
void *choose_dlsym_in_libc(const struct lookup *lookup);
void *choose_dlvsym(const struct lookup *lookup);
void *choose_dlopen(struct load *load);
void *choose_dlopen_in_namespace(struct load *load);
void *choose_dlmopen(struct namespace_load *load);

/* Stands in for libc's own dlsym, which interposers look up in order to bypass each other. */
dlsym_function dlsym_in_libc;

static atomic_bool saw_deepbind, saw_dlmopen;

/* This library's entry in the dynamic linker's list. NULL under musl. */
static struct link_map *own_link_map(void)
{
    Dl_info info;
    void *map = NULL;
    return dladdr1 && dladdr1((void *)own_link_map, &info, &map, RTLD_DL_LINKMAP) ? map : NULL;
}

/* We hook every function that could tell its address, so it is read from libc's symbol table. */
static dlsym_function *find_libc_dlsym(void)
{
    static void *_Atomic cached;
    void *found = cached;
    if (found)
        return found;
    const struct link_map *map = own_link_map();
    while (map && map->l_prev)
        map = map->l_prev;
    for (; map && !found; map = map->l_next)
        found = dynamic_section_libc_dlsym(map->l_addr, map->l_ld);
    found = found ? found : musl_dlsym();
    cached = found;
    return found;
}

void *libc_dlsym(void *handle, const char *name)
{
    /* Volatile, so that this is no tail call and RTLD_NEXT counts from this library. */
    void *volatile symbol = find_libc_dlsym()(handle, name);
    return symbol;
}

static dlsym_function *find_next_dlsym(void)
{
    dlsym_function *next = __atomic_load_n(&cuda_dlsym, __ATOMIC_RELAXED);
    if (!next) {
        next = libc_dlsym(RTLD_NEXT, "dlsym"); /* another preload's, if there is one */
        __atomic_store_n(&cuda_dlsym, next, __ATOMIC_RELAXED);
    }
    return next;
}

void *next_dlsym(void *handle, const char *name)
{
    void *volatile symbol = find_next_dlsym()(handle, name);
    return symbol;
}

static void *absent(void)
{
    return NULL;
}

static void *next_function(void *_Atomic *cached, const char *name)
{
    if (!*cached) {
        void *found = libc_dlsym(RTLD_NEXT, name); /* another preload's dlsym may call our dlvsym */
        *cached = found ? found : (void *)absent;  /* musl has neither dlvsym nor dlmopen */
    }
    return *cached;
}

static void *next_dlvsym(void)
{
    static void *_Atomic cached;
    return next_function(&cached, "dlvsym");
}

void *next_dlmopen(void)
{
    static void *_Atomic cached;
    return next_function(&cached, "dlmopen");
}

static void *dlsym_of_hook(void *handle, const char *name)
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

static void *hide_libc_dlsym(void *found)
{
    return found == find_libc_dlsym() ? (void *)dlsym_in_libc : found;
}

static void *dlsym_of_dlsym(void *handle, const char *name)
{
    return hide_libc_dlsym(libc_dlsym(handle, name));
}

static void *dlvsym_of_dlsym(void *handle, const char *name, const char *version)
{
    return hide_libc_dlsym(((__typeof__(dlvsym) *)next_dlvsym())(handle, name, version));
}

/* Patches what has been loaded past our hooks. Returns the name's index in the table of hooks, or -1. */
static int before_lookup(const struct lookup *lookup)
{
    Lmid_t namespace;
    if (saw_deepbind)
        got_patch_new_objects(NULL, LM_ID_BASE);
    if (saw_dlmopen && lookup->handle != RTLD_DEFAULT && lookup->handle != RTLD_NEXT &&
        dlinfo(lookup->handle, RTLD_DI_LMID, &namespace) == 0 && namespace != LM_ID_BASE)
        got_patch_new_objects(lookup->handle, namespace);
    if (is_cuda_function(lookup->name))
        gate_install();
    return cuda_hook_index(lookup->name);
}

/* The result of these lookups depends on the caller, so we cannot make them ourselves and replace it. Instead
 * libcuda's symbol is redirected to our hook, and the dynamic linker finds that wherever it would find
 * libcuda's. */
static void *choose_with_redirect(const struct lookup *lookup, void *next)
{
    int hook = before_lookup(lookup);
    if (hook >= 0)
        cuda_hook_redirect(hook);
    return next;
}

static bool asks_for_libc_dlsym(const struct lookup *lookup)
{
    /* With a second interposer, what RTLD_NEXT finds depends on the caller. */
    return symbol_names_equal(lookup->name, "dlsym") &&
           (lookup->handle != RTLD_NEXT || find_next_dlsym() == find_libc_dlsym());
}

void *choose_dlsym(const struct lookup *lookup)
{
    dlsym_function *next = find_next_dlsym();
    if (is_bypassed || !lookup->name)
        return next;
    if (asks_for_libc_dlsym(lookup))
        return dlsym_of_dlsym;
    if (lookup->handle == RTLD_NEXT)
        return choose_with_redirect(lookup, next);
    return before_lookup(lookup) >= 0 ? dlsym_of_hook : next;
}

void *choose_dlsym_in_libc(const struct lookup *lookup)
{
    dlsym_function *next = find_libc_dlsym();
    return is_bypassed || !lookup->name ? (void *)next : choose_with_redirect(lookup, next);
}

void *choose_dlvsym(const struct lookup *lookup)
{
    if (is_bypassed || !lookup->name)
        return next_dlvsym();
    return symbol_names_equal(lookup->name, "dlsym") ? (void *)dlvsym_of_dlsym
                                                     : choose_with_redirect(lookup, next_dlvsym());
}

static const char *file_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static bool is_libcuda(const char *path)
{
    return path && str_starts_with(file_name(path), "libcuda.so");
}

bool is_nvidia_library(const char *path)
{
    static const char *const prefixes[] = {"libnvidia-", "libGLX_nvidia.", "libEGL_nvidia.", "libnvcuvid.",
                                           "libnvoptix."};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (str_starts_with(file_name(path), prefixes[i]))
            return true;
    return is_libcuda(path);
}

/* With RTLD_DEEPBIND a library binds to libc's ioctl, which bypasses the quota. */
static void before_load(struct load *load)
{
    if (!(load->flags & RTLD_DEEPBIND) || !load->file)
        return;
    if (is_nvidia_library(load->file))
        load->flags &= ~RTLD_DEEPBIND;
    else
        saw_deepbind = true;
}

void *choose_dlopen(struct load *load)
{
    static void *_Atomic next;
    before_load(load);
    return next_function(&next, "dlopen");
}

/* Preloads exist only in the main namespace, so libcuda is always loaded there. */
void *choose_dlmopen(struct namespace_load *load)
{
    if (is_libcuda(load->load.file))
        load->namespace = LM_ID_BASE;
    if (load->namespace == LM_ID_BASE)
        before_load(&load->load);
    else
        saw_dlmopen = true;
    return next_dlmopen();
}

static void *dlopen_in_main_namespace(const char *file, int flags)
{
    return dlmopen(LM_ID_BASE, file, flags);
}

void *choose_dlopen_in_namespace(struct load *load)
{
    return is_libcuda(load->file) ? (void *)dlopen_in_main_namespace : choose_dlopen(load);
}

void dlsym_hooks_init(void)
{
    const struct link_map *own = own_link_map(), *map = own, *later = own;
    while (map && !is_libcuda(map->l_name))
        map = map->l_prev;
    while (later && !is_libcuda(later->l_name))
        later = later->l_next;
    if (later) /* before the program can copy an address from its GOT */
        gate_install();
    if (!map)
        return;
    /* libcuda was preloaded ahead of us, so the program has been bound to it and not to our exports. */
    for (int hook = 0; hook < cuda_hook_count; hook++)
        cuda_hook_redirect(hook);
    got_patch_new_objects(NULL, LM_ID_BASE);
}
