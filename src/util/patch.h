/* Changes the symbol tables and GOT slots of loaded objects, which may be read-only. These enter the dynamic
 * loader. */
#pragma once
#include "util/dynamic_section.h"

/* Calls `change` while the range, which lies in one segment of a loaded object, is writable. `change` must
 * not enter the dynamic loader. Warns on failure. */
bool patch_range(const void *start, size_t size, void (*change)(void *context), void *context);

void patch_word(const void *address, uintptr_t value);

/* Changes the address that the library's symbol table gives for the name. */
void patch_symbol(void *library, const char *name, void *target);

/* A word that the dynamic linker has filled with the address of another object's symbol. */
struct import {
    const char *name;
    void *value; /* before lazy binding, an address in the object itself */
    /* False for a variable, which the program may have changed, and for a function whose address is its PLT
     * entry, which a lookup of the name would make call itself. */
    bool can_go_by_name;
};

/* `choose` returns each import's new address, or NULL to leave it. */
void patch_imports(const struct link_map *map, void *(*choose)(const struct import *import, void *context),
                   void *context);
