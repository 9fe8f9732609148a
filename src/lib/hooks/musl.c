#include "lib/hooks/musl.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "lib/hooks/hooks.h"

#pragma weak dlvsym
__attribute__((weak)) int __register_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void),
                                            void *library);

struct symbols {
    uintptr_t base;
    const ElfW(Sym) * entries;
    const char *names;
    uint32_t count;
};

/* The table of symbols has no length of its own: it ends with the last chain of the hash table. */
static uint32_t count_by_gnu_hash(const uint32_t *table)
{
    uint32_t bucket_count = table[0], first = table[1], filter_words = table[2], last = 0;
    const uint32_t *buckets = table + 4 + filter_words * sizeof(ElfW(Addr)) / sizeof(uint32_t);
    const uint32_t *chains = buckets + bucket_count;
    for (uint32_t i = 0; i < bucket_count; i++)
        last = buckets[i] > last ? buckets[i] : last;
    if (!last)
        return 0;
    while (!(chains[last - first] & 1))
        last++;
    return last + 1;
}

/* Unlike glibc, musl leaves the load address out of the dynamic section. */
static void read_dynamic_section(const ElfW(Dyn) * entry, struct symbols *symbols)
{
    for (; entry->d_tag != DT_NULL; entry++) {
        const void *address = (const void *)(symbols->base + entry->d_un.d_ptr);
        if (entry->d_tag == DT_SYMTAB)
            symbols->entries = address;
        else if (entry->d_tag == DT_STRTAB)
            symbols->names = address;
        else if (entry->d_tag == DT_HASH)
            symbols->count = ((const uint32_t *)address)[1];
        else if (entry->d_tag == DT_GNU_HASH)
            symbols->count = count_by_gnu_hash(address);
    }
}

static bool is_same(const char *a, const char *b)
{
    for (; *a && *a == *b; a++)
        b++;
    return *a == *b;
}

static void *definition(const struct symbols *symbols, const char *name)
{
    for (uint32_t i = 0; symbols->entries && symbols->names && i < symbols->count; i++) {
        const ElfW(Sym) *entry = &symbols->entries[i];
        if (entry->st_shndx != SHN_UNDEF && is_same(symbols->names + entry->st_name, name))
            return (void *)(symbols->base + entry->st_value);
    }
    return NULL;
}

static int take_if_libc(struct dl_phdr_info *object, size_t size, void *found)
{
    (void)size;
    struct symbols symbols = {.base = object->dlpi_addr};
    for (int i = 0; i < object->dlpi_phnum; i++)
        if (object->dlpi_phdr[i].p_type == PT_DYNAMIC)
            read_dynamic_section((const void *)(symbols.base + object->dlpi_phdr[i].p_vaddr), &symbols);
    /* Other preloads may define dlsym too, but hardly dlinfo. */
    *(void **)found = definition(&symbols, "dlinfo") ? definition(&symbols, "dlsym") : NULL;
    return *(void **)found != NULL;
}

void *musl_dlsym(void)
{
    void *found = NULL;
    dl_iterate_phdr(take_if_libc, &found);
    return found;
}

/* For the library's own calls. glibc would link in a stub that insists on __register_atfork. */
int pthread_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void))
{
    if (dlvsym)
        return __register_atfork(prepare, parent, child, NULL); /* we are never unloaded */
    __typeof__(pthread_atfork) *in_musl = next_dlsym(RTLD_NEXT, "pthread_atfork");
    return in_musl(prepare, parent, child);
}
