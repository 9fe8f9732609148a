/* Points libcuda's symbol table at the stubs, so that every lookup finds those: the dynamic linker's, another
 * preload's, and that of our own hooks. Threads that come here together each do all the work. */
#include <dlfcn.h>
#include <errno.h>

#include "lib/hooks/hooks.h"
#include "lib/hooks/python_api.h"
#include "lib/suspend/suspend.h"
#include "nvidia/cuda.h"
#include "util/patch.h"

struct symbol_table {
    uintptr_t base;
    struct dynamic_section section;
    uint32_t count;
};

/* A symbol that leads elsewhere by now gets no stub. */
static void redirect_symbols(void *context)
{
    const struct symbol_table *table = context;
    for (uint32_t i = 0; i < table->count; i++) {
        ElfW(Sym) *symbol = (ElfW(Sym) *)&table->section.symbols[i];
        const char *name = table->section.names + symbol->st_name;
        if (!symbol->st_shndx || ELF64_ST_TYPE(symbol->st_info) != STT_FUNC || !is_cuda_function(name))
            continue;
        void *stub = stub_add((void *)(table->base + symbol->st_value), name);
        if (stub)
            __atomic_store_n(&symbol->st_value, (uintptr_t)stub - table->base, __ATOMIC_RELEASE);
    }
}

/* Its constructor runs after ours, but it is the one that will be active. */
static bool has_earlier_copy(void)
{
    void *first = libc_dlsym(RTLD_DEFAULT, "gpuquota_usage");
    return first && first != (void *)gpuquota_usage;
}

void gate_install(void)
{
    static THREAD_LOCAL bool is_installing;
    if (stubs_are_installed || is_bypassed || is_installing)
        return;
    int saved_errno = errno;
    struct link_map *map;
    Dl_info object;
    is_installing = true;
    if (cuda_library() && !has_earlier_copy() && dlinfo(cuda_library(), RTLD_DI_LINKMAP, &map) == 0 &&
        dladdr(map->l_ld, &object)) {
        struct symbol_table table = {map->l_addr, dynamic_section_read(map->l_addr, map->l_ld), 0};
        table.count = dynamic_section_symbol_count(&table.section);
        stubs_set_range((uintptr_t)object.dli_fbase,
                        (uintptr_t)map->l_ld); /* the code lies before the data */
        if (patch_range(table.section.symbols, table.count * sizeof(ElfW(Sym)), redirect_symbols, &table)) {
            got_patch_for_gate();
            stubs_are_installed = true;
        }
    }
    dlerror();
    is_installing = false;
    errno = saved_errno;
}
