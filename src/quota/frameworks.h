/* The frameworks and CUDA libraries that are recognised by the names of their files. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The texts are arrays, so that the table costs the preload library no relocations. */
struct framework {
    char name[16];
    char file_prefixes[2][16]; /* of the libraries that call the driver */
    bool makes_context;        /* false for a library that works in another's context */

    /* The rest is for a framework that takes a memory pool, whatever the job needs. */
    uint32_t flag;          /* FRAMEWORK_..., set in a slot whose process has loaded it */
    char path_parts[2][16]; /* show that it is loaded */
    uint32_t pool_flag;     /* SLOT_..., which shows that it has taken the pool */
    char pool_advice[64];
};

extern const struct framework frameworks[];
extern const size_t framework_count;

/* NULL if the file name is not a known one. */
const struct framework *framework_of_file(const char *name);

/* The FRAMEWORK_ flags that a loaded object at this path shows. */
uint32_t framework_flags(const char *path);
