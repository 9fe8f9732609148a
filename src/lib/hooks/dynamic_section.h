/* Reads the dynamic section of a loaded ELF object. Calls nothing in libc, so it is safe before libc is
 * ready. */
#pragma once
#include <link.h>
#include <stdint.h>

struct dynamic_section {
    const ElfW(Sym) * symbols;
    const char *names;
    const uint32_t *hash, *gnu_hash;
    const ElfW(Rela) * relocations[2]; /* those of the PLT, and the rest */
    size_t relocation_bytes[2];
};

/* The object's first program header of this type, or NULL. */
const ElfW(Phdr) * find_segment(const struct dl_phdr_info *object, uint32_t type);

struct dynamic_section dynamic_section_read(const struct dl_phdr_info *object);

/* The symbol by which the object itself defines this name, or NULL. */
const ElfW(Sym) * dynamic_section_find(const struct dynamic_section *section, const char *name);
