/* load_plugin local|deep|namespace FILE: loads a build of take_memory.c in that way, and runs it. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv)
{
    if (argc != 3)
        return 2;
    void *plugin = strcmp(argv[1], "namespace") == 0
                       ? dlmopen(LM_ID_NEWLM, argv[2], RTLD_NOW)
                       : dlopen(argv[2], RTLD_NOW | (strcmp(argv[1], "deep") == 0 ? RTLD_DEEPBIND : 0));
    int (*take_memory)(void) = plugin ? dlsym(plugin, "take_memory") : NULL;
    if (!take_memory) {
        fprintf(stderr, "%s\n", dlerror());
        return 2;
    }
    return take_memory();
}
