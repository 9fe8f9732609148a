/* Finds the ledger files in a directory. Every command that looks for quotas does it through this. It follows
 * no symbolic link below the directory, and does not change the working directory. */
#pragma once
#include "ledger/ledger.h"

struct walk_entry {
    int dir_fd;
    int depth; /* of its directory; 0 for the one where the walk began */
    const char *name, *path;
};

enum walk_action {
    WALK_TAKE,
    WALK_SKIP,
    WALK_LEAVE_DIRECTORY,
};

/* A file named *.ledger or *.cache is taken for a ledger, whatever it is. These flags add to that. */
enum {
    WALK_ANY_NAME = 1, /* a regular file of a ledger's size */
    WALK_TMP = 2,      /* what is left of a ledger that was being created or removed */
};

struct walk {
    void (*visit)(const struct walk_entry *ledger, void *context);
    void *context;
    int max_depth;
    unsigned flags;
    /* Optional. The first is called for every entry, the second for every directory once it is open. */
    enum walk_action (*filter)(const struct walk_entry *entry, void *context);
    void (*enter)(int fd, const char *path, int depth, void *context);
};

void walk_ledgers(const char *directory, const struct walk *walk);
