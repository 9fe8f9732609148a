/* What the files of this folder share beyond the format. */
#pragma once
#include "ledger/format.h"
#include "util/file.h"

/* With O_APPEND, a stray write by the program to our descriptor cannot land on the header. */
#define LEDGER_OPEN_FLAGS (O_RDWR | O_APPEND | O_UNTRUSTED)

static inline uint64_t ledger_pages(uint64_t bytes)
{
    return bytes / LEDGER_PAGE + (bytes % LEDGER_PAGE != 0);
}

static inline off_t section_offset(const struct ledger *ledger, const void *section)
{
    return ledger->offset + ((const char *)section - (const char *)ledger->file);
}

static inline const void *original_of(const struct ledger *copy, const void *section)
{
    return (const char *)copy->original->file + ((const char *)section - (const char *)copy->file);
}

/* file.c */
extern const struct ledger_layout ledger_layout;
bool ledger_check(int fd, struct ledger_location location, struct error *error);
struct ledger_file *ledger_map(int fd, off_t offset);
bool ledger_allocate(const struct ledger *ledger, const void *section, size_t size);
int ledger_reopen(const struct ledger *ledger); /* -1 if the path no longer leads to the same file */
const char *ledger_errno_text(void);            /* why reopening or allocating has failed */

/* Takes over a descriptor from ledger_reopen, and keeps its locks until ledger_unpin, even if the program
 * closes all descriptors. On failure it returns NULL, and leaves the descriptor open. */
void *ledger_pin(const struct ledger *ledger, int fd, int *kept_fd, struct error *error);
void ledger_unpin(void *pin, int kept_fd);

/* lifecycle.c. This one fails with EEXIST if another process was first. */
bool ledger_create(struct ledger_location location, const struct ledger_params *params);

/* Adds a ledger to a host file that has none, in place, because other programs may have the file mapped. */
bool ledger_embed(int fd, struct ledger_location location, const struct ledger_params *params,
                  struct error *error);

/* For the holder of a presence lock. False if the path leads to another file by now, or is about to. */
bool ledger_advance_generation(const struct ledger *ledger);

/* limits.c. The most specific limit for a GPU wins: a MIG instance's, the longest UUID's, an index's, and
 * then the one for every GPU, with which the search starts at rank -1. */
struct best_match {
    uint64_t amount;
    int64_t rank;
};

void best_match_consider(struct best_match *best, const struct gpu_selector *selector, uint64_t amount,
                         const struct gpu_id *gpu);

/* multi_user.c. A word that has been cut off reads as 0. */
bool copy_without_fault(void *to, const void *from, size_t size);
uint32_t ledger_load_u32(const struct ledger *ledger, const _Atomic uint32_t *word);
uint64_t ledger_load_u64(const struct ledger *ledger, const _Atomic uint64_t *word);

/* oom_log.c. The holder count must be in range. */
uint64_t failure_checksum(const struct ledger_failure *failure);
uint64_t failure_details_checksum(const struct ledger_failure *failure);

/* suspension.c. For the first process to open an ended quota's ledger. */
void ledger_forget_suspension(struct ledger *ledger);

/* members.c. The first needs no control file in the check. The second adds to the bytes of each GPU entry. */
bool slot_process_is_alive(struct liveness_check *check, uint32_t slot_index);
void ledger_sum_host_copies(const struct ledger *ledger, uint32_t slot_index, uint64_t bytes[LEDGER_GPUS]);

/* slot.c */
bool slot_is_locked(struct liveness_check *check, uint32_t slot_index); /* in the ledger file */
bool ledger_slot_holds(const struct ledger *ledger, int gpu, uint32_t slot_index);

/* Refunds all that a slot holds on a GPU, unless its generation has changed. */
void ledger_clear_slot(struct ledger *ledger, int gpu, uint32_t writer, uint32_t slot_index,
                       uint64_t generation);

/* shared_mem.c. A slot index of LEDGER_SLOTS means none. */
uint32_t shared_mem_holder_slot(const struct ledger *ledger, uint32_t holder);
uint32_t shared_mem_first_holder(const struct ledger *ledger, const struct shared_mem *entry);
bool shared_mem_is_locked(const struct ledger *ledger, const struct ctl_file *ctl, uint64_t state);
void shared_mem_refund(struct ledger *ledger, int gpu, uint32_t writer, uint32_t index, uint64_t state);
