/* Prints what dlopen, dlsym and dlerror answer, in a form that does not depend on addresses. */
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

static void look_up(const char *where, void *handle, const char *name)
{
    errno = 0;
    void *symbol = dlsym(handle, name);
    int error_number = errno;
    const char *error = dlerror();
    Dl_info info;
    const char *file = symbol && dladdr(symbol, &info) ? strrchr(info.dli_fname, '/') + 1 : "nothing";
    printf("%s %s: %s, errno %d, %s\n", where, name, file, error_number, error ? error : "no error");
}

static void *load(const char *how, const char *file, int flags)
{
    void *library = dlopen(file, flags);
    const char *error = dlerror();
    printf("%s: %s\n", how, library && !error ? "ok" : error);
    return library;
}

static void look_everywhere(void *library)
{
    static const char *const names[] = {
        "getppid", "cudnnCreate", "curlish", "cuMemAllocManagedToo", "cuInit", "cuMem", "cu", "c", ""};
    for (size_t i = 0; i < sizeof names / sizeof names[0]; i++) {
        look_up("default", RTLD_DEFAULT, names[i]);
        look_up("next", RTLD_NEXT, names[i]);
        look_up("handle", library, names[i]);
    }
}

int main(void)
{
    printf("at the start: %s\n", dlerror() ? "an error" : "no error");
    load("missing", "libmissing.so", RTLD_NOW);
    dlclose(load("by $ORIGIN", "$ORIGIN/private/liblookalikes.so", RTLD_NOW));
    void *library = load("by RPATH", "liblookalikes.so", RTLD_NOW);
    look_everywhere(library);
    look_up("handle", library, "cuMemAllocManaged");
    /* Programs tell by such a name whether CUDA is loaded. */
    printf("CUDA is %s\n", dlsym(RTLD_DEFAULT, "cuMemAlloc_v2") || !dlerror() ? "there" : "absent");

    load("deeply", "liblookalikes.so", RTLD_NOW | RTLD_GLOBAL | RTLD_DEEPBIND);
    look_everywhere(load("CUDA", "libcuda.so.1", RTLD_NOW));
    look_everywhere(load("the program", NULL, RTLD_NOW));
    return 0;
}
