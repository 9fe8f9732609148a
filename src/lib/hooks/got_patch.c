/* A plugin opened with RTLD_DEEPBIND passes that on to the libraries it links, so a libcuda loaded that way
 * has libc's ioctl in its slot, and the plugin reaches CUDA past our hooks, by linking or by dlsym. The
 * dlopen hook cannot act after the call; but a plugin is of no use before a dlsym, and there we give those
 * slots the values that they would have had without the flag. */
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "lib/hooks/hooks.h"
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

struct relocations {
    const ElfW(Sym) * symbols;
    const char *names;
    const ElfW(Rela) * lists[2];
    size_t sizes[2];
};

static const ElfW(Phdr) * segment(const struct dl_phdr_info *object, uint32_t type)
{
    for (int i = 0; i < object->dlpi_phnum; i++)
        if (object->dlpi_phdr[i].p_type == type)
            return &object->dlpi_phdr[i];
    return NULL;
}

static struct relocations find_relocations(const struct dl_phdr_info *object)
{
    struct relocations found = {0};
    const ElfW(Phdr) *dynamic = segment(object, PT_DYNAMIC);
    for (const ElfW(Dyn) *entry = dynamic ? (const void *)(object->dlpi_addr + dynamic->p_vaddr) : NULL;
         entry && entry->d_tag != DT_NULL; entry++) {
        /* glibc has usually added the load address already. */
        uintptr_t value = entry->d_un.d_ptr;
        const void *address = (const void *)(value < object->dlpi_addr ? value + object->dlpi_addr : value);
        if (entry->d_tag == DT_SYMTAB)
            found.symbols = address;
        else if (entry->d_tag == DT_STRTAB)
            found.names = address;
        else if (entry->d_tag == DT_JMPREL || entry->d_tag == DT_RELA)
            found.lists[entry->d_tag == DT_RELA] = address;
        else if (entry->d_tag == DT_PLTRELSZ || entry->d_tag == DT_RELASZ)
            found.sizes[entry->d_tag == DT_RELASZ] = value;
    }
    return found;
}

static void rebind_slot(const struct dl_phdr_info *object, uintptr_t slot, void *target)
{
    if (!target || *(void **)slot == target)
        return;
    uintptr_t page_size = (uintptr_t)sysconf(_SC_PAGESIZE), page = slot & -page_size;
    const ElfW(Phdr) *relro = segment(object, PT_GNU_RELRO);
    uintptr_t start = relro ? object->dlpi_addr + relro->p_vaddr : 0;
    bool is_sealed = relro && page >= (start & -page_size) && page < ((start + relro->p_memsz) & -page_size);
    if (is_sealed && mprotect((void *)page, page_size, PROT_READ | PROT_WRITE) != 0) {
        log_msg("warning: %s was loaded with RTLD_DEEPBIND and cannot be brought under the quota: %s",
                object->dlpi_name, strerror(errno));
        return;
    }
    __atomic_store_n((void **)slot, target, __ATOMIC_RELAXED);
    if (is_sealed)
        mprotect((void *)page, page_size, PROT_READ);
}

static void rebind(const struct dl_phdr_info *object)
{
    struct relocations found = find_relocations(object);
    bool is_nvidias = is_nvidia_library(object->dlpi_name);
    for (size_t list = 0; found.symbols && found.names && list < COUNT_OF(found.lists); list++)
        for (size_t i = 0; found.lists[list] && i < found.sizes[list] / sizeof(ElfW(Rela)); i++) {
            const ElfW(Rela) *entry = &found.lists[list][i];
            const ElfW(Sym) *symbol = &found.symbols[ELF64_R_SYM(entry->r_info)];
            if (!IS_SLOT(ELF64_R_TYPE(entry->r_info)) || symbol->st_shndx != SHN_UNDEF)
                continue;
            const char *name = found.names + symbol->st_name;
            if ((is_nvidias && strcmp(name, "ioctl") == 0) || strcmp(name, "dlsym") == 0 ||
                hook_named(name) >= 0)
                rebind_slot(object, object->dlpi_addr + entry->r_offset, next_dlsym(RTLD_DEFAULT, name));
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
static size_t rebind_from(size_t first)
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
            rebind(&search.found);
        }
        if (library)
            dlclose(library);
    }
}

void mend_deep_binding(void)
{
    static _Atomic unsigned long long mended_at;
    static _Atomic uint64_t progress; /* unloads << 32 | objects mended; their order holds until an unload */
    static THREAD_LOCAL bool is_mending;
    struct dl_phdr_info now = {0};
    dl_iterate_phdr(read_counters, &now);
    if (now.dlpi_adds == mended_at || is_mending)
        return;
    int saved_errno = errno;
    is_mending = true;
    uint64_t earlier = progress, unloads = (uint32_t)now.dlpi_subs;
    size_t first = earlier && earlier >> 32 == unloads ? (uint32_t)earlier : 1; /* 0 is the program */
    progress = unloads << 32 | rebind_from(first);
    mended_at = now.dlpi_adds;
    is_mending = false;
    errno = saved_errno;
}
