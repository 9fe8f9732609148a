/* The machine's folder: the mapped state file and the files that stand for device nodes.
 * Files are reached by raw system calls, which neither a preload nor thread cancellation can catch. */
#pragma once

#include "kernel.h"

#include <stdatomic.h>

struct machine {
    uint64_t magic;
    struct hardware hardware;
    uint32_t host_namespace;
    _Atomic uint32_t last_file_id, last_process, last_client, failures_due;
    _Atomic uint64_t last_reap_ended, last_reap_took;
    _Alignas(64) _Atomic uint64_t store[];
};

/* Valid once gpusim_hardware() has succeeded. */
extern struct machine *_Atomic machine;

static inline uint32_t driver_version(void)
{
    return machine->hardware.version;
}

static inline const struct card *card_of(uint32_t gpu)
{
    return &machine->hardware.cards[gpu];
}

/* Opens a node whether or not this container was given it. */
int open_node(int node, int flags);
int open_process_file(void);
void close_file(int fd);
bool gpu_is_visible(uint32_t gpu);
/* 0 if /proc cannot tell. */
uint32_t own_pid_namespace(void);
