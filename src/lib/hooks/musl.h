/* musl starts no program whose preload needs a function that it lacks, so the library needs none: it refers
 * to dlvsym weakly, and musl.c stands in for another. `make test-portable` finds any new one. */
#pragma once

/* The library hides libc's dlsym behind its own, and without dlvsym cannot ask for it. This reads the address
 * from the C library's symbol table, and calls no string function. */
void *musl_dlsym(void);
