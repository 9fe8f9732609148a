/* Recognises and reads HAMi's cache files without mapping them. One that only HAMi-core has used holds no
 * ledger. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "ledger/ledger.h"

#define HAMI_CACHE_SUFFIX ".cache"

/* HAMi's monitor wants the cache file to be alone in its directory. So in a file with that suffix, the ledger
 * is embedded behind HAMi's shared region. Any other path is a ledger of its own. */
struct ledger_location locate_ledger(const char *path);

bool is_named_as_a_cache(const char *name);

/* The name is relative to the directory, which may be AT_FDCWD. Links are not followed. */
bool cache_holds_ledger(int directory, const char *name);

/* Seconds since 1970, by the container's clock; 0 if it has launched nothing. */
int64_t cache_last_launch(int directory, const char *name);
