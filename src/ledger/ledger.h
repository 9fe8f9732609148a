/* A ledger holds the limits, use and recent failures of one quota, in a file that its processes share.
 * This header opens and creates the file; the others in this folder work on it. No operation waits for
 * another process. Within a process, the caller serialises the use of a seat. */
#pragma once
#include <string.h>
#include <sys/types.h>

#include "ledger/format.h"
#include "util/error.h"

#define LEDGER_MAGIC "gpuquota"
#define TMP_SUFFIX ".draft"

struct ledger {
    struct ledger_file *file;
    uint64_t identity; /* of the inode */
    bool is_copy;      /* a private snapshot, see ledger/snapshot.h */
    bool is_given_up;  /* by ledger_guard */
    int kept_fd;       /* see file_keep_locks */
    char path[LEDGER_PATH];
};

/* A scheduler's monitor wants its cache file alone in its directory, so in a file of this ending the ledger
 * lodges behind the cache. Returns where in the file the ledger begins. */
#define HAMI_CACHE_SUFFIX ".cache"
#define HAMI_CACHE_MAGIC 19920718
off_t ledger_start(const char *path);

struct ledger_params {
    const struct limits *limits;
    const char *parent; /* the enclosing quota's ledger, or "" */
    mode_t mode;
    bool is_private; /* an existing file must belong to this user */
};

/* With a plan, creates the file if it is missing. On failure, errno is ENOENT if that was the reason. */
bool ledger_open(struct ledger *ledger, const char *path, const struct ledger_params *plan,
                 struct error *error);
void ledger_close(struct ledger *ledger);

/* These two do nothing unless the file is this user's and nobody has it open. Removal takes the files with
 * the given suffixes along, before anyone can make a new ledger of that name. */
bool ledger_replace(const char *path, const struct ledger_params *plan);
bool ledger_remove(const char *path, const char *const *suffixes, size_t suffix_count);

/* Deletes what a killed process left of a new ledger or of a removal. True if it is gone. */
bool ledger_remove_tmp(const char *draft);

/* A new descriptor for the same file, or -1 if the path no longer leads to it. */
int ledger_reopen(const struct ledger *ledger);

/* Why ledger_reopen, or a call on its descriptor, has just failed. */
const char *ledger_errno_text(void);

/* Touching a mapping beyond its file's end raises SIGBUS. So if the file has been cut short, this puts zeros
 * of our own in its place, and returns false. */
bool ledger_guard(struct ledger *ledger);

/* False once the file has been overwritten, or ledger_guard has given it up. */
static inline bool ledger_is_intact(const struct ledger *ledger)
{
    return memcmp(ledger->file->header.layout.magic, LEDGER_MAGIC, 8) == 0;
}

/* Checks that a descriptor is a whole ledger of this version. */
bool ledger_check(int fd, const char *path, struct error *error);

/* The GPU's number in this ledger, made if need be; -1 if there is no room. */
int ledger_add_gpu(struct ledger *ledger, const struct gpu_id *id);

/* Allocate the space that counting on a GPU needs, so that a full disk is an error and never a SIGBUS. */
bool ledger_prepare_rows(struct ledger *ledger, int gpu, struct error *error);
bool ledger_prepare_shared_mem(struct ledger *ledger, int gpu, struct error *error);

static inline uint32_t ledger_option(const struct ledger *ledger, enum quota_option choice)
{
    return atomic_load_explicit(&ledger->file->header.options[choice], memory_order_relaxed);
}

static inline uint32_t ledger_slot_count(const struct ledger *ledger)
{
    uint32_t count = ledger->file->header.slot_count;
    return count < LEDGER_SLOTS ? count : LEDGER_SLOTS;
}

static inline uint32_t ledger_shared_mem_count(const struct ledger *ledger, int gpu)
{
    uint32_t count = ledger->file->gpus[gpu].has_shares ? ledger->file->gpus[gpu].share_count : 0;
    return count < LEDGER_SHARED_MEM_MAX ? count : LEDGER_SHARED_MEM_MAX;
}
