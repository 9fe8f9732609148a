/* A plugin opened with RTLD_DEEPBIND passes that flag on to the libraries it links. A libcuda loaded that way
 * binds to libc's ioctl, and the plugin binds to libcuda and libc's dlsym, all without our hooks. The dlopen
 * hook cannot act after the call, but a program needs dlsym before it can use a plugin. So the dlsym hook
 * gives those GOT slots the values that they would have had without the flag. */
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "lib/hooks/dynamic_section.h"
#include "lib/hooks/hooks.h"
#include "util/clock.h"
#include "util/error.h"
#include "util/str.h"

#if defined(__x86_64__)
#define IS_SLOT(type) ((type) == R_X86_64_JUMP_SLOT || (type) == R_X86_64_GLOB_DAT)
#else
#define IS_SLOT(type) ((type) == R_AARCH64_JUMP_SLOT || (type) == R_AARCH64_GLOB_DAT)
#endif

struct search {
    size_t skip; /* objects already seen */
    struct dl_phdr_info found;
    char name[1024];
};

/* Stores to a read-only page, and returns 0 or an errno. The lock keeps a second thread from making the page
 * read-only again before the store. It holds the owner's PID, so that a forked child can take it over.
 * Nothing under it enters the dynamic loader, which a preloaded mprotect might do. */
static int store_read_only(void **slot, void *value, uintptr_t page, size_t page_size)
{
    static _Atomic pid_t lock;
    for (pid_t self = getpid(); atomic_exchange(&lock, self) == self;)
        sleep_ns(MICROSECOND);
    int error = syscall(SYS_mprotect, page, page_size, PROT_READ | PROT_WRITE) == 0 ? 0 : errno;
    if (!error) {
        __atomic_store_n(slot, value, __ATOMIC_RELAXED);
        syscall(SYS_mprotect, page, page_size, PROT_READ);
    }
    lock = 0;
    return error;
}

static void patch_slot(const struct dl_phdr_info *object, uintptr_t slot, void *target)
{
    if (!target || *(void **)slot == target)
        return;
    uintptr_t page_size = (uintptr_t)sysconf(_SC_PAGESIZE), page = slot & -page_size;
    const ElfW(Phdr) *relro = find_segment(object, PT_GNU_RELRO);
    uintptr_t start = relro ? object->dlpi_addr + relro->p_vaddr : 0;
    bool is_read_only =
        relro && page >= (start & -page_size) && page < ((start + relro->p_memsz) & -page_size);
    int error = 0;
    if (is_read_only)
        error = store_read_only((void **)slot, target, page, page_size);
    else
        __atomic_store_n((void **)slot, target, __ATOMIC_RELAXED);
    if (error)
        log_msg("warning: %s was loaded with RTLD_DEEPBIND and cannot be brought under the quota: %s",
                object->dlpi_name, strerror(error));
}

static void patch_object(const struct dl_phdr_info *object)
{
    struct dynamic_section found = dynamic_section_read(object);
    bool is_nvidia = is_nvidia_library(object->dlpi_name);
    for (size_t list = 0; list < COUNT_OF(found.relocations); list++)
        for (size_t i = 0; found.relocations[list] && i < found.relocation_bytes[list] / sizeof(ElfW(Rela));
             i++) {
            const ElfW(Rela) *entry = &found.relocations[list][i];
            const ElfW(Sym) *symbol = &found.symbols[ELF64_R_SYM(entry->r_info)];
            if (!IS_SLOT(ELF64_R_TYPE(entry->r_info)) || symbol->st_shndx != SHN_UNDEF)
                continue;
            const char *name = found.names + symbol->st_name;
            if ((is_nvidia && strcmp(name, "ioctl") == 0) || strcmp(name, "dlsym") == 0 ||
                cuda_hook_index(name) >= 0)
                patch_slot(object, object->dlpi_addr + entry->r_offset, next_dlsym(RTLD_DEFAULT, name));
        }
}

static int find_object(struct dl_phdr_info *object, size_t size, void *context)
{
    (void)size;
    struct search *search = context;
    if (search->skip-- > 0)
        return 0;
    search->found = *object;
    str_copy(search->name, sizeof search->name, object->dlpi_name);
    return 1;
}

static int read_counters(struct dl_phdr_info *object, size_t size, void *copy)
{
    (void)size;
    *(struct dl_phdr_info *)copy =
        (struct dl_phdr_info){.dlpi_adds = object->dlpi_adds, .dlpi_subs = object->dlpi_subs};
    return 1;
}

/* Returns the number of objects. */
static size_t patch_from(size_t first)
{
    for (size_t seen = first;; seen++) {
        struct search search = {.skip = seen};
        if (!dl_iterate_phdr(find_object, &search))
            return seen;
        /* This waits until another thread has finished relocating it, and keeps it loaded. */
        void *library = dlopen(search.name, RTLD_LAZY | RTLD_NOLOAD);
        struct link_map *map;
        if (library && dlinfo(library, RTLD_DI_LINKMAP, &map) == 0 && map->l_addr == search.found.dlpi_addr) {
            search.found.dlpi_name = search.name;
            patch_object(&search.found);
        }
        if (library)
            dlclose(library);
    }
}

void got_patch_new_objects(void)
{
    static _Atomic unsigned long long patched_at;
    static _Atomic uint64_t progress; /* unloads << 32 | objects done; only an unload reorders them */
    static THREAD_LOCAL bool is_patching;
    struct dl_phdr_info now = {0};
    dl_iterate_phdr(read_counters, &now);
    if (now.dlpi_adds == patched_at || is_patching)
        return;
    int saved_errno = errno;
    int cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    is_patching = true;
    uint64_t earlier = progress, unloads = (uint32_t)now.dlpi_subs;
    size_t first = earlier && earlier >> 32 == unloads ? (uint32_t)earlier : 1; /* 0 is the program */
    progress = unloads << 32 | patch_from(first);
    patched_at = now.dlpi_adds;
    is_patching = false;
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
}
