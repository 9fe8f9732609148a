#include "util/patch.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "util/clock.h"
#include "util/error.h"
#include "util/str.h"

#if defined(__x86_64__)
#define IS_SLOT(type) ((type) == R_X86_64_JUMP_SLOT || (type) == R_X86_64_GLOB_DAT)
#define IS_POINTER(type) ((type) == R_X86_64_64)
#else
#define IS_SLOT(type) ((type) == R_AARCH64_JUMP_SLOT || (type) == R_AARCH64_GLOB_DAT)
#define IS_POINTER(type) ((type) == R_AARCH64_ABS64)
#endif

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

/* The lock keeps a second thread from making the pages read-only again too early. It holds the owner's PID,
 * so that a forked child can take it over. Nothing under it enters the dynamic loader, which a preloaded
 * mprotect might do. */
bool patch_range(const void *start, size_t size, void (*change)(void *context), void *context)
{
    static _Atomic pid_t lock;
    Dl_info object;
    if (!dladdr(start, &object))
        return false;
    uintptr_t page_size = (uintptr_t)sysconf(_SC_PAGESIZE), page = (uintptr_t)start & -page_size;
    size += (uintptr_t)start - page;
    long protection = page_protection(object.dli_fbase, page, page_size);
    int cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    for (pid_t self = getpid(); atomic_exchange(&lock, self) == self;)
        sleep_ns(MICROSECOND);
    int error = syscall(SYS_mprotect, page, size, protection | PROT_WRITE) == 0 ? 0 : errno;
    if (!error) {
        change(context);
        syscall(SYS_mprotect, page, size, protection);
    }
    lock = 0;
    if (error)
        WARN_ONCE("some GPU calls may bypass the quota, because %s cannot be patched: %s", object.dli_fname,
                  errno_text(error));
    pthread_setcancelstate(cancel_state, NULL);
    return !error;
}

struct store {
    uintptr_t *word, value;
};

static void store_word(void *context)
{
    const struct store *store = context;
    __atomic_store_n(store->word, store->value, __ATOMIC_RELEASE);
}

void patch_word(const void *address, uintptr_t value)
{
    struct store store = {(uintptr_t *)address, value};
    if (__atomic_load_n(store.word, __ATOMIC_RELAXED) != value)
        patch_range(address, sizeof value, store_word, &store);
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

void patch_imports(const struct link_map *map, void *(*choose)(const struct import *import, void *context),
                   void *context)
{
    struct dynamic_section section = dynamic_section_read(map->l_addr, map->l_ld);
    for (size_t list = 0; list < COUNT_OF(section.relocations); list++)
        for (size_t i = 0; i < section.relocation_bytes[list] / sizeof(ElfW(Rela)); i++) {
            const ElfW(Rela) *entry = &section.relocations[list][i];
            uint32_t type = ELF64_R_TYPE(entry->r_info);
            const ElfW(Sym) *symbol = &section.symbols[ELF64_R_SYM(entry->r_info)];
            void **word = (void **)(map->l_addr + entry->r_offset);
            bool is_pointer = IS_POINTER(type) && !entry->r_addend && (uintptr_t)word % sizeof *word == 0;
            if ((!IS_SLOT(type) && !is_pointer) || symbol->st_shndx != SHN_UNDEF)
                continue;
            void *target = choose(
                &(struct import){section.names + symbol->st_name, *word, IS_SLOT(type) && !symbol->st_value},
                context);
            if (target)
                patch_word(word, (uintptr_t)target);
        }
}
