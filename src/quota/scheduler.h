/* Where a scheduler's quota lives. HAMi, Volcano and KAI give each container a directory on the node,
 * containers/<pod UID>_<name>, for HAMi's cache file. Their monitors want nothing else there, so the ledger
 * is embedded in that file. If a cache's name X does not end in .cache, the ledger is X.ledger beside it. */
#pragma once
#include "hami/env.h"

/* Whether a library has HAMi-core's file name. */
bool scheduler_library_is_loaded(void);

/* Whether that is so, or the variables name a quota. */
bool scheduler_is_likely(const struct hami_env *hami);

/* Works out the paths of the cache and the ledger, if there is a scheduler. Creates nothing. */
void scheduler_find_ledger(struct hami_env *hami);

/* KAI leaves it to the library to make the container's directory. */
bool scheduler_make_directory(const struct hami_env *hami, struct error *error);
