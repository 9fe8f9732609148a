/* The command line of gpuquota-sim. */
#pragma once

#include "../kernel/kernel.h"

/* As for timeout(1) and env(1). */
enum {
    EXIT_OWN_FAILURE = 125,
    EXIT_CANNOT_RUN = 126,
    EXIT_NOT_FOUND = 127
};

struct options {
    struct hardware hardware;
    bool describes_hardware, prints_state, reset_peak, sets_failures;
    uint32_t failures;
    const char *folder;
    char **command; /* NULL if there is none */
};

/* Exits on a mistake, and after --help. */
struct options parse_options(int argc, char **argv);
__attribute__((noreturn, format(printf, 1, 2))) void fail(const char *format, ...);
