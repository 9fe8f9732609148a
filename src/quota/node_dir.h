/* The node directory: where the jobs of all users publish small files for each other.
 *
 * Only a file's owner writes it, and a write lock shows that the owner is alive. Others can open it only for
 * reading, so they can neither take nor block that lock. Anyone may put anything into the directory, so
 * readers trust nothing but the file's owner, and never wait. */
#pragma once
#include <sys/stat.h>

#include "config/settings.h"

#define NODE_FILE_PREFIX "gpuquota-node-" /* then the ID in 16 hex digits, and a suffix */

enum {
    NODE_PATH = LEDGER_PATH + 64,
    /* A walk ignores whatever is beyond these. */
    NODE_FILES_PER_USER_MAX = 4096,
    NODE_ENTRIES_MAX = 1 << 18,
};

/* GPUQUOTA_NODE_DIR, or else /dev/shm itself. A subdirectory would belong to the user who came first, who
 * could then delete the others' files. It does not follow GPUQUOTA_DIR, which differs between users. */
void node_dir_path(const struct settings *settings, char directory[LEDGER_PATH]);

void node_file_path(const char *directory, uint64_t id, const char *suffix, char path[NODE_PATH]);

/* Publishes a world-readable file that has its contents and its lock from the moment it appears, and returns
 * a read-write descriptor, or -1 with errno. The file is alive while that open description lasts, in whatever
 * process. Take the ID from random_u64; this user's earlier file with the same ID is replaced. */
int node_file_create(const char *directory, uint64_t id, const char *suffix, const void *contents,
                     size_t size, struct error *error);

/* The same for a FIFO, which is alive while it has a writer. Its readers get POLLHUP when that ends. */
int node_fifo_create(const char *directory, uint64_t id, const char *suffix);

void node_file_remove(const char *directory, uint64_t id, const char *suffix);

/* systemd deletes a user's files in /dev/shm at logout (RemoveIPC). The owner then creates the file again. */
bool node_file_was_deleted(int fd);

/* Whether the owner still holds the file that a reader has open. */
bool node_file_is_alive(int fd);

struct node_file {
    int fd; /* read-only, and closed after the visit; read it with pread, and never map it */
    uint64_t id;
    uid_t owner;
    off_t size;
};

/* Opens a live regular file for reading. False if there is none. */
bool node_file_open(const char *directory, uint64_t id, const char *suffix, struct node_file *file);

/* Visits each live regular file that has the suffix, for as long as the visitor returns true. On the way it
 * deletes the dead ones that this user may delete, each with its FIFO. The visitor may be NULL. */
#define NODE_FIFO_SUFFIX ".fifo"
void node_dir_walk(const char *directory, const char *suffix,
                   bool (*visit)(const struct node_file *file, void *context), void *context);
