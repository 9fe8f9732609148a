/* With OPTION_PROFILE on, every charge and refund is appended to a log beside the ledger. `run --profile`
 * creates and reads the log, and the library that it preloads writes it. */
#pragma once
#include <assert.h>
#include <stdint.h>

#define PROFILE_SUFFIX ".profile"

enum {
    PROFILE_ENTRIES_MAX = 1 << 18
};

enum entry_type {
    ENTRY_PROCESS = 1, /* comes before the slot's other entries; the text is its command */
    ENTRY_CHARGE,      /* the text is the file name of the library that called the driver */
    ENTRY_IMPORT,
    ENTRY_REFUND,
    ENTRY_MARK, /* the text is the program's label for this instant; it has a PID and a rank, but no slot */
};

struct profile_entry {
    int64_t at; /* on the monotonic clock */
    uint64_t generation;
    uint64_t block; /* identifies the allocation within the slot, until it is refunded */
    uint64_t bytes;
    uint32_t tag;
    int32_t pid, rank;
    uint16_t slot_index;
    uint16_t exporter; /* of an import: the slot of its first holder, or LEDGER_SLOTS */
    uint8_t type, gpu, kind;
    char text[77];
};

static_assert(sizeof(struct profile_entry) == 128, "an entry divides a page, so a full disk cannot tear it");
