/* A library with names that begin as CUDA's do, and one that is the very name of a hook. */
#define DEFINE(name)                                       \
    __attribute__((visibility("default"))) int name(void); \
    int name(void)                                         \
    {                                                      \
        return 0;                                          \
    }

DEFINE(cudnnCreate)
DEFINE(curlish)
DEFINE(cuMemAllocManagedToo)
DEFINE(cuMemAllocManaged)
