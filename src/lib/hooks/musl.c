/* musl does not start a program whose preload needs a function that musl lacks. So the library refers to such
 * functions weakly, and this file replaces them. `make test-portable` finds any new one. */
#include <dlfcn.h>
#include <pthread.h>

#include "lib/hooks/hooks.h"
#include "util/dynamic_section.h"

__attribute__((weak)) int __register_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void),
                                            void *library);

static int find_dlsym_in_libc(struct dl_phdr_info *object, size_t size, void *found)
{
    (void)size;
    for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum;
         segment++)
        if (segment->p_type == PT_DYNAMIC)
            *(void **)found = dynamic_section_libc_dlsym(
                object->dlpi_addr, (const void *)(object->dlpi_addr + segment->p_vaddr));
    return *(void **)found != NULL;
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
    if (__register_atfork)
        return __register_atfork(prepare, parent, child, NULL); /* we are never unloaded */
    __typeof__(pthread_atfork) *in_musl = next_dlsym(RTLD_NEXT, "pthread_atfork");
    return in_musl(prepare, parent, child);
}
