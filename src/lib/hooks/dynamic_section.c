#include "lib/hooks/dynamic_section.h"

#include <stdbool.h>
#include <stddef.h>

const ElfW(Phdr) * find_segment(const struct dl_phdr_info *object, uint32_t type)
{
    for (int i = 0; i < object->dlpi_phnum; i++)
        if (object->dlpi_phdr[i].p_type == type)
            return &object->dlpi_phdr[i];
    return NULL;
}

struct dynamic_section dynamic_section_read(const struct dl_phdr_info *object)
{
    struct dynamic_section section = {0};
    const ElfW(Phdr) *segment = find_segment(object, PT_DYNAMIC);
    for (const ElfW(Dyn) *entry = segment ? (const void *)(object->dlpi_addr + segment->p_vaddr) : NULL;
         entry && entry->d_tag != DT_NULL; entry++) {
        /* glibc has usually added the load address already; musl never does. */
        uintptr_t value = entry->d_un.d_ptr;
        const void *address = (const void *)(value < object->dlpi_addr ? value + object->dlpi_addr : value);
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

static bool defines(const struct dynamic_section *section, uint32_t index, const char *name)
{
    const char *own = section->names + section->symbols[index].st_name;
    for (; *own && *own == *name; own++)
        name++;
    return *own == *name && section->symbols[index].st_shndx != SHN_UNDEF;
}

static const ElfW(Sym) * find_by_gnu_hash(const struct dynamic_section *section, const char *name)
{
    const uint32_t *table = section->gnu_hash;
    uint32_t bucket_count = table[0], first_symbol = table[1], bloom_words = table[2], hash = 5381;
    const uint32_t *buckets = table + 4 + bloom_words * sizeof(ElfW(Addr)) / sizeof(uint32_t);
    const uint32_t *chains = buckets + bucket_count;
    for (const char *c = name; *c; c++)
        hash = hash * 33 + (unsigned char)*c;
    /* The low bit marks the last entry of a chain. */
    for (uint32_t i = buckets[hash % bucket_count]; i; i = chains[i - first_symbol] & 1 ? 0 : i + 1)
        if ((chains[i - first_symbol] | 1) == (hash | 1) && defines(section, i, name))
            return &section->symbols[i];
    return NULL;
}

const ElfW(Sym) * dynamic_section_find(const struct dynamic_section *section, const char *name)
{
    if (section->gnu_hash)
        return find_by_gnu_hash(section, name);
    uint32_t count = section->hash ? section->hash[1] : 0;
    for (uint32_t i = 0; i < count; i++)
        if (defines(section, i, name))
            return &section->symbols[i];
    return NULL;
}
