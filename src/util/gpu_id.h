/* The identity of a GPU, or of one MIG instance. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <sys/sysinfo.h>

#include "util/str.h"

/* Stored in ledgers. Only uuid and instance identify; the rest describes. */
struct gpu_id {
    uint8_t uuid[16];
    uint32_t instance; /* 0 for a whole GPU, else the MIG instance's number + 1 */
    int32_t index;     /* NVML's, where the GPU was first seen; -1 if unknown */
    uint64_t size;
};

bool gpu_id_equal(const struct gpu_id *a, const struct gpu_id *b);

/* "GPU-2ef8d4a2-a4bf-...", cut after so many of its 32 hex digits. */
struct short_text uuid_text(const uint8_t uuid[16], unsigned digits);

/* Takes a whole UUID or a prefix, with or without "GPU-". Returns the number of hex digits, or 0. */
unsigned uuid_parse(const char *text, uint8_t uuid[16]);

/* For messages: "GPU 0", "GPU 0 instance 2", or the start of the UUID if the index is unknown. */
struct short_text gpu_label(const struct gpu_id *id);

/* The size of a unified GPU, one with no memory of its own: that of the machine's memory. */
static inline uint64_t unified_gpu_size(void)
{
    struct sysinfo machine;
    return sysinfo(&machine) == 0 ? (uint64_t)machine.totalram * machine.mem_unit : 0;
}
