/* Rebinds objects that the dynamic linker has bound past our hooks:
 * - A plugin opened with RTLD_DEEPBIND, and the libraries that it links, prefer libc's and libcuda's
 *   definitions. Their GOT slots get the values that they would have had without the flag.
 * - A namespace made by dlmopen has no preloads. Its objects get our dlopen and dlsym, and the main
 *   namespace's libcuda in place of their own copy.
 *
 * The load hooks cannot act after the call. But a program needs dlsym to use a plugin, so it is done then. */
#include <dlfcn.h>
#include <errno.h>
#include <string.h>

#include "lib/hooks/hooks.h"
#include "lib/suspend/suspend.h"
#include "nvidia/cuda.h"
#include "util/error.h"
#include "util/patch.h"
#include "util/str.h"

enum {
    NAMESPACES_MAX = 16 /* glibc's limit */
};

void *dlopen_in_namespace(const char *file, int flags);

/* The main namespace's CUDA function of this name, with our hook if it has one. NULL for any other name. */
static void *main_cuda_function(const char *name)
{
    void *found = str_starts_with(name, "cu") ? cuda_symbol(name) : NULL;
    return found && cuda_hook_index(name) >= 0 ? cuda_hook_replace(cuda_hook_index(name), found) : found;
}

/* Makes every symbol of a namespace's own libcuda lead to the main namespace's. It is too late for that if a
 * constructor has started this copy. */
static bool forward_libcuda(void *library, const struct link_map *map)
{
    int count;
    CUresult (*count_devices)(int *) = libc_dlsym(library, "cuDeviceGetCount");
    if (count_devices && count_devices == cuda_symbol("cuDeviceGetCount"))
        return true;
    if (!count_devices || count_devices(&count) != CUDA_ERROR_NOT_INITIALIZED ||
        (!cuda_library() && !dlopen(map->l_name, RTLD_LAZY))) {
        log_msg("warning: %s was started in a namespace made by dlmopen, where the quota cannot follow it",
                map->l_name);
        return false;
    }
    struct dynamic_section section = dynamic_section_read(map->l_addr, map->l_ld);
    for (uint32_t i = 0, end = dynamic_section_symbol_count(&section); i < end; i++) {
        const ElfW(Sym) *symbol = &section.symbols[i];
        void *target = symbol->st_shndx ? main_cuda_function(section.names + symbol->st_name) : NULL;
        if (target)
            patch_word(&symbol->st_value, (uintptr_t)target - map->l_addr);
    }
    return true;
}

struct pass {
    Lmid_t namespace;
    const struct link_map *object; /* any one in it */
    const struct link_map *patched;
    bool forwards_cuda;
    bool only_gates;
    size_t position; /* of the object to find */
    char name[1024];
};

/* What an imported name must be bound to, or NULL to leave it. */
static void *target_for(const struct import *import, void *context)
{
    const struct pass *pass = context;
    const char *name = import->name;
    if (pass->only_gates)
        return is_cuda_function(name) ? stub_for(import->value) : NULL;
    if (!import->can_go_by_name)
        return pass->forwards_cuda && import->value ? main_cuda_function(name) : NULL;
    if (strcmp(name, "dlsym") == 0 || strcmp(name, "dlvsym") == 0 || strcmp(name, "dlmopen") == 0 ||
        (strcmp(name, "ioctl") == 0 && is_nvidia_library(pass->patched->l_name)))
        return libc_dlsym(RTLD_DEFAULT, name);
    if (pass->namespace == LM_ID_BASE)
        return cuda_hook_index(name) >= 0 ? libc_dlsym(RTLD_DEFAULT, name) : NULL;
    if (strcmp(name, "dlopen") == 0)
        return dlopen_in_namespace;
    if (strcmp(name, "dlerror") == 0) /* each namespace's libc has its own last error */
        return dlerror;
    return pass->forwards_cuda ? main_cuda_function(name) : NULL;
}

/* Runs under dl_iterate_phdr only for its lock, since that function lists no other namespace than ours. */
static int copy_name(struct dl_phdr_info *unused, size_t size, void *context)
{
    (void)unused, (void)size;
    struct pass *pass = context;
    const struct link_map *map = pass->object;
    while (map->l_prev)
        map = map->l_prev;
    for (size_t i = 0; map && i < pass->position; i++)
        map = map->l_next;
    if (map)
        str_copy(pass->name, sizeof pass->name, map->l_name);
    return map ? 1 : -1;
}

/* This waits until another thread has finished relocating the object, and keeps it loaded. */
static void *open_loaded(Lmid_t namespace, const char *name, struct link_map **map)
{
    void *library = namespace == LM_ID_BASE
                        ? dlopen(*name ? name : NULL, RTLD_LAZY | RTLD_NOLOAD)
                        : ((__typeof__(dlmopen) *)next_dlmopen())(namespace, name, RTLD_LAZY | RTLD_NOLOAD);
    if (library)
        dlinfo(library, RTLD_DI_LINKMAP, (void *)map);
    return library;
}

/* Returns the number of objects. */
static size_t patch_from(size_t first, void *handle, Lmid_t namespace, bool only_gates)
{
    struct pass pass = {.namespace = namespace, .only_gates = only_gates};
    struct link_map *map = NULL;
    void *library = handle ? open_loaded(namespace, CUDA_LIBRARY, &map) : NULL;
    if (library) {
        pass.forwards_cuda = forward_libcuda(library, map);
        dlclose(library);
    }
    dlinfo(handle ? handle : dlopen(NULL, RTLD_LAZY), RTLD_DI_LINKMAP, (void *)&pass.object);
    for (pass.position = first; dl_iterate_phdr(copy_name, &pass) > 0; pass.position++)
        if ((library = open_loaded(namespace, pass.name, &map))) {
            pass.patched = map;
            patch_imports(map, target_for, &pass);
            dlclose(library);
        }
    return pass.position;
}

void got_patch_for_gate(void)
{
    patch_from(0, NULL, LM_ID_BASE, true);
}

static int read_counters(struct dl_phdr_info *object, size_t size, void *copy)
{
    (void)size;
    *(struct dl_phdr_info *)copy =
        (struct dl_phdr_info){.dlpi_adds = object->dlpi_adds, .dlpi_subs = object->dlpi_subs};
    return 1;
}

void got_patch_new_objects(void *handle, long namespace)
{
    static _Atomic unsigned long long patched_at[NAMESPACES_MAX];
    static _Atomic uint64_t progress; /* unloads << 32 | objects done; only an unload reorders them */
    static THREAD_LOCAL bool is_patching;
    struct dl_phdr_info now = {0};
    dl_iterate_phdr(read_counters, &now);
    if (namespace >= NAMESPACES_MAX || now.dlpi_adds == patched_at[namespace] || is_patching)
        return;
    int saved_errno = errno;
    is_patching = true;
    uint64_t earlier = progress, unloads = (uint32_t)now.dlpi_subs;
    if (namespace == LM_ID_BASE)
        progress = unloads << 32 |
                   patch_from(earlier >> 32 == unloads ? (uint32_t)earlier : 0, NULL, namespace, false);
    else
        patch_from(0, handle, namespace, false);
    patched_at[namespace] = now.dlpi_adds;
    is_patching = false;
    dlerror();
    errno = saved_errno;
}
