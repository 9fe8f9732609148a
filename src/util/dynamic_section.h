/* Reads the dynamic section of a loaded ELF object. Calls nothing in libc, so it is safe before libc is
 * ready. */
#pragma once
#include <link.h>
#include <stdbool.h>
#include <stdint.h>

struct dynamic_section {
    const ElfW(Sym) * symbols;
    const char *names;
    const uint32_t *hash;
    const struct gnu_hash *gnu_hash;
    const ElfW(Rela) * relocations[2]; /* those of the PLT, and the rest */
    size_t relocation_bytes[2];
};

struct dynamic_section dynamic_section_read(uintptr_t base, const ElfW(Dyn) * entries);
uint32_t dynamic_section_symbol_count(const struct dynamic_section *section);

/* The symbol by which the object itself defines this name, or NULL. */
const ElfW(Sym) * dynamic_section_find(const struct dynamic_section *section, const char *name);

/* The address of dlsym if this object is the C library, else NULL. */
void *dynamic_section_libc_dlsym(uintptr_t base, const ElfW(Dyn) * entries);

bool symbol_names_equal(const char *a, const char *b);
