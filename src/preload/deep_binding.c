/* A plugin opened with RTLD_DEEPBIND passes that on to the libraries it links, so a libcuda loaded that way
 * has libc's ioctl in its slot. The dlopen hook cannot act after the call; but a plugin is of no use before a
 * dlsym, and there we point the slots back at the hook. */
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"
#include "preload/preload.h"

struct search {
    size_t skip; /* NVIDIA libraries already seen */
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
    if (*(void **)slot == target)
        return;
    uintptr_t page_size = (uintptr_t)sysconf(_SC_PAGESIZE), page = slot & -page_size;
    const ElfW(Phdr) *relro = segment(object, PT_GNU_RELRO);
    uintptr_t start = relro ? object->dlpi_addr + relro->p_vaddr : 0;
    bool is_sealed = relro && page >= (start & -page_size) && page < ((start + relro->p_memsz) & -page_size);
    if (is_sealed && mprotect((void *)page, page_size, PROT_READ | PROT_WRITE) != 0) {
        say("warning: %s was loaded with RTLD_DEEPBIND and cannot be brought under the quota: %s",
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
    for (size_t list = 0; found.symbols && found.names && list < COUNT_OF(found.lists); list++)
        for (size_t i = 0; found.lists[list] && i < found.sizes[list] / sizeof(ElfW(Rela)); i++) {
            const ElfW(Rela) *entry = &found.lists[list][i];
            size_t symbol = ELF64_R_SYM(entry->r_info);
            if (symbol && strcmp(found.names + found.symbols[symbol].st_name, "ioctl") == 0)
                rebind_slot(object, object->dlpi_addr + entry->r_offset, next_dlsym(RTLD_DEFAULT, "ioctl"));
        }
}

static int find_nvidia_library(struct dl_phdr_info *object, size_t size, void *context)
{
    (void)size;
    struct search *search = context;
    if (!is_nvidia_library(object->dlpi_name) || search->skip-- > 0)
        return 0;
    search->found = *object;
    text_copy(search->name, sizeof search->name, object->dlpi_name);
    return 1;
}

static int count_loads(struct dl_phdr_info *object, size_t size, void *loads)
{
    (void)size;
    *(unsigned long long *)loads = object->dlpi_adds;
    return 1;
}

void mend_deep_binding(void)
{
    static _Atomic unsigned long long mended_at;
    static THREAD_LOCAL bool is_mending;
    unsigned long long loads = 0;
    dl_iterate_phdr(count_loads, &loads);
    if (loads == mended_at || is_mending)
        return;
    int saved_errno = errno;
    is_mending = true;
    for (size_t seen = 0;; seen++) {
        struct search search = {.skip = seen};
        if (!dl_iterate_phdr(find_nvidia_library, &search))
            break;
        /* This waits until another thread has finished relocating it, and keeps it loaded. */
        void *library = dlopen(search.name, RTLD_LAZY | RTLD_NOLOAD);
        if (library) {
            rebind(&search.found);
            dlclose(library);
        }
    }
    mended_at = loads;
    is_mending = false;
    errno = saved_errno;
}
