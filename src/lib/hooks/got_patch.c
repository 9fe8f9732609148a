/* Rebinds objects that the dynamic linker has bound past our hooks:
 * - A plugin opened with RTLD_DEEPBIND, and the libraries that it links, prefer libc's and libcuda's
 *   definitions. Their GOT slots get the values that they would have had without the flag.
 * - A namespace made by dlmopen has no preloads. Its objects get our dlopen and dlsym, and the main
 *   namespace's libcuda in place of their own copy.
 *
 * The load hooks cannot act after the call. But a program needs dlsym to use a plugin, so it is done then. */
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "lib/hooks/dynamic_section.h"
#include "lib/hooks/hooks.h"
#include "nvidia/cuda.h"
#include "util/clock.h"
#include "util/error.h"
#include "util/str.h"

#if defined(__x86_64__)
#define IS_SLOT(type) ((type) == R_X86_64_JUMP_SLOT || (type) == R_X86_64_GLOB_DAT)
#else
#define IS_SLOT(type) ((type) == R_AARCH64_JUMP_SLOT || (type) == R_AARCH64_GLOB_DAT)
#endif

enum {
    NAMESPACES_MAX = 16 /* glibc's limit */
};

void *dlopen_in_namespace(const char *file, int flags);

/* The protection that the dynamic linker gave a page of the object with this ELF header. */
static int page_protection(const ElfW(Ehdr) * header, uintptr_t page, uintptr_t page_size)
{
    const ElfW(Phdr) *segments = (const void *)((const char *)header + header->e_phoff);
    uintptr_t base = 0;
    int protection = PROT_READ;
    for (const ElfW(Phdr) *segment = segments; segment < segments + header->e_phnum; segment++) {
        if (segment->p_type == PT_LOAD && segment->p_offset == 0)
            base = (uintptr_t)header - segment->p_vaddr;
        uintptr_t start = (base + segment->p_vaddr) & -page_size;
        uintptr_t end = base + segment->p_vaddr + segment->p_memsz;
        if (segment->p_type == PT_GNU_RELRO && page >= start && page < (end & -page_size))
            return PROT_READ;
        if (segment->p_type == PT_LOAD && page >= start && page < end)
            protection = PROT_READ | (segment->p_flags & PF_W ? PROT_WRITE : 0) |
                         (segment->p_flags & PF_X ? PROT_EXEC : 0);
    }
    return protection;
}

/* Stores to a word of a loaded object, which may be read-only. The lock keeps a second thread from making the
 * page read-only again before the store. It holds the owner's PID, so that a forked child can take it over.
 * Nothing under it enters the dynamic loader, which a preloaded mprotect might do. */
static void patch_word(const void *address, uintptr_t value)
{
    static _Atomic pid_t lock;
    uintptr_t *word = (uintptr_t *)address;
    Dl_info object;
    if (__atomic_load_n(word, __ATOMIC_RELAXED) == value || !dladdr(word, &object))
        return;
    uintptr_t page_size = (uintptr_t)sysconf(_SC_PAGESIZE), page = (uintptr_t)word & -page_size;
    long protection = page_protection(object.dli_fbase, page, page_size);
    int cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    for (pid_t self = getpid(); atomic_exchange(&lock, self) == self;)
        sleep_ns(MICROSECOND);
    int error = syscall(SYS_mprotect, page, page_size, protection | PROT_WRITE) == 0 ? 0 : errno;
    if (!error) {
        __atomic_store_n(word, value, __ATOMIC_RELEASE);
        syscall(SYS_mprotect, page, page_size, protection);
    }
    lock = 0;
    if (error)
        WARN_ONCE("some GPU calls may bypass the quota, because %s cannot be patched: %s", object.dli_fname,
                  errno_text(error));
    pthread_setcancelstate(cancel_state, NULL);
}

void patch_symbol(void *library, const char *name, void *target)
{
    struct link_map *map;
    if (dlinfo(library, RTLD_DI_LINKMAP, &map) != 0)
        return;
    struct dynamic_section section = dynamic_section_read(map->l_addr, map->l_ld);
    const ElfW(Sym) *symbol = dynamic_section_find(&section, name);
    if (symbol)
        patch_word(&symbol->st_value, (uintptr_t)target - map->l_addr);
}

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
    bool forwards_cuda;
    size_t position; /* of the object to find */
    char name[1024];
};

/* What an imported name must be bound to, or NULL to leave it. */
static void *target_for(const struct pass *pass, const struct link_map *map, const char *name)
{
    if (strcmp(name, "dlsym") == 0 || strcmp(name, "dlvsym") == 0 || strcmp(name, "dlmopen") == 0 ||
        (strcmp(name, "ioctl") == 0 && is_nvidia_library(map->l_name)))
        return libc_dlsym(RTLD_DEFAULT, name);
    if (pass->namespace == LM_ID_BASE)
        return cuda_hook_index(name) >= 0 ? libc_dlsym(RTLD_DEFAULT, name) : NULL;
    if (strcmp(name, "dlopen") == 0)
        return dlopen_in_namespace;
    if (strcmp(name, "dlerror") == 0) /* each namespace's libc has its own last error */
        return dlerror;
    return pass->forwards_cuda ? main_cuda_function(name) : NULL;
}

static void patch_object(const struct pass *pass, const struct link_map *map)
{
    struct dynamic_section section = dynamic_section_read(map->l_addr, map->l_ld);
    for (size_t list = 0; list < COUNT_OF(section.relocations); list++)
        for (size_t i = 0; i < section.relocation_bytes[list] / sizeof(ElfW(Rela)); i++) {
            const ElfW(Rela) *entry = &section.relocations[list][i];
            const ElfW(Sym) *symbol = &section.symbols[ELF64_R_SYM(entry->r_info)];
            /* An undefined symbol with a value is a PLT entry, which would end up calling itself. */
            if (!IS_SLOT(ELF64_R_TYPE(entry->r_info)) || symbol->st_shndx != SHN_UNDEF || symbol->st_value)
                continue;
            void *target = target_for(pass, map, section.names + symbol->st_name);
            if (target)
                patch_word((void *)(map->l_addr + entry->r_offset), (uintptr_t)target);
        }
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
static size_t patch_from(size_t first, void *handle, Lmid_t namespace)
{
    struct pass pass = {.namespace = namespace};
    struct link_map *map = NULL;
    void *library = handle ? open_loaded(namespace, CUDA_LIBRARY, &map) : NULL;
    if (library) {
        pass.forwards_cuda = forward_libcuda(library, map);
        dlclose(library);
    }
    dlinfo(handle ? handle : dlopen(NULL, RTLD_LAZY), RTLD_DI_LINKMAP, (void *)&pass.object);
    for (pass.position = first; dl_iterate_phdr(copy_name, &pass) > 0; pass.position++)
        if ((library = open_loaded(namespace, pass.name, &map))) {
            patch_object(&pass, map);
            dlclose(library);
        }
    return pass.position;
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
        progress =
            unloads << 32 | patch_from(earlier >> 32 == unloads ? (uint32_t)earlier : 0, NULL, namespace);
    else
        patch_from(0, handle, namespace);
    patched_at[namespace] = now.dlpi_adds;
    is_patching = false;
    dlerror();
    errno = saved_errno;
}
