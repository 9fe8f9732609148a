#include "util/dynamic_section.h"

#include <stddef.h>

struct dynamic_section dynamic_section_read(uintptr_t base, const ElfW(Dyn) * entries)
{
    struct dynamic_section section = {0};
    for (const ElfW(Dyn) *entry = entries; entry && entry->d_tag != DT_NULL; entry++) {
        /* glibc has usually added the load address already; musl never does. */
        uintptr_t value = entry->d_un.d_ptr;
        const void *address = (const void *)(value < base ? value + base : value);
        if (entry->d_tag == DT_SYMTAB)
            section.symbols = address;
        else if (entry->d_tag == DT_STRTAB)
            section.names = address;
        else if (entry->d_tag == DT_HASH)
            section.hash = address;
        else if (entry->d_tag == DT_GNU_HASH)
            section.gnu_hash = address;
        else if (entry->d_tag == DT_JMPREL || entry->d_tag == DT_RELA)
            section.relocations[entry->d_tag == DT_RELA] = address;
        else if (entry->d_tag == DT_PLTRELSZ || entry->d_tag == DT_RELASZ)
            section.relocation_bytes[entry->d_tag == DT_RELASZ] = value;
    }
    return section.symbols && section.names ? section : (struct dynamic_section){0};
}

bool symbol_names_equal(const char *a, const char *b)
{
    for (; *a && *a == *b; a++)
        b++;
    return *a == *b;
}

static bool defines(const struct dynamic_section *section, uint32_t index, const char *name)
{
    const ElfW(Sym) *symbol = &section->symbols[index];
    return symbol->st_shndx != SHN_UNDEF && symbol_names_equal(section->names + symbol->st_name, name);
}

struct gnu_hash {
    uint32_t bucket_count, first_symbol, bloom_words, bloom_shift;
    /* The buckets follow, and then each symbol's hash, which is odd at the end of a chain. */
    ElfW(Addr) bloom[];
};

static const uint32_t *buckets_of(const struct gnu_hash *table)
{
    return (const uint32_t *)(table->bloom + table->bloom_words);
}

static uint32_t hash_of_symbol(const struct gnu_hash *table, uint32_t index)
{
    return buckets_of(table)[table->bucket_count + index - table->first_symbol];
}

uint32_t dynamic_section_symbol_count(const struct dynamic_section *section)
{
    const struct gnu_hash *table = section->gnu_hash;
    if (!table)
        return section->hash ? section->hash[1] : 0;
    uint32_t last = 0;
    for (uint32_t i = 0; i < table->bucket_count; i++)
        last = buckets_of(table)[i] > last ? buckets_of(table)[i] : last;
    while (last && !(hash_of_symbol(table, last) & 1))
        last++;
    return last + 1;
}

static const ElfW(Sym) * find_by_gnu_hash(const struct dynamic_section *section, const char *name)
{
    const struct gnu_hash *table = section->gnu_hash;
    uint32_t hash = 5381;
    for (const char *c = name; *c; c++)
        hash = hash * 33 + (unsigned char)*c;
    for (uint32_t i = buckets_of(table)[hash % table->bucket_count]; i;
         i = hash_of_symbol(table, i) & 1 ? 0 : i + 1)
        if ((hash_of_symbol(table, i) | 1) == (hash | 1) && defines(section, i, name))
            return &section->symbols[i];
    return NULL;
}

const ElfW(Sym) * dynamic_section_find(const struct dynamic_section *section, const char *name)
{
    if (section->gnu_hash)
        return find_by_gnu_hash(section, name);
    uint32_t count = dynamic_section_symbol_count(section);
    for (uint32_t i = 0; i < count; i++)
        if (defines(section, i, name))
            return &section->symbols[i];
    return NULL;
}

void *dynamic_section_libc_dlsym(uintptr_t base, const ElfW(Dyn) * entries)
{
    struct dynamic_section section = dynamic_section_read(base, entries);
    /* Preloads may define dlsym too, but not dlinfo. */
    const ElfW(Sym) *symbol =
        dynamic_section_find(&section, "dlinfo") ? dynamic_section_find(&section, "dlsym") : NULL;
    return symbol ? (void *)(base + symbol->st_value) : NULL;
}
