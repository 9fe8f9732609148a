/* musl does not start a program whose preload needs a function that musl lacks. So the library refers to such
 * functions weakly, and this file replaces them. `make test-portable` finds any new one. */
#include <dlfcn.h>
#include <pthread.h>

#include "lib/hooks/dynamic_section.h"
#include "lib/hooks/hooks.h"

#pragma weak dlvsym
__attribute__((weak)) int __register_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void),
                                            void *library);

static int find_dlsym_in_libc(struct dl_phdr_info *object, size_t size, void *found)
{
    (void)size;
    struct dynamic_section section = dynamic_section_read(object);
    /* Other preloads may define dlsym too, but not dlinfo. */
    const ElfW(Sym) *symbol =
        dynamic_section_find(&section, "dlinfo") ? dynamic_section_find(&section, "dlsym") : NULL;
    if (symbol)
        *(void **)found = (void *)(object->dlpi_addr + symbol->st_value);
    return symbol != NULL;
}

void *musl_dlsym(void)
{
    void *found = NULL;
    dl_iterate_phdr(find_dlsym_in_libc, &found);
    return found;
}

/* For the library's own calls. glibc would link in a stub that requires __register_atfork. */
int pthread_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void))
{
    if (dlvsym)
        return __register_atfork(prepare, parent, child, NULL); /* we are never unloaded */
    __typeof__(pthread_atfork) *in_musl = next_dlsym(RTLD_NEXT, "pthread_atfork");
    return in_musl(prepare, parent, child);
}
