/* This process's part in its quota: the chain, opened at the first use of a GPU, and the one lock that guards
 * the library's own tables. The lock is never held across a call to the driver. */
#pragma once
#include "ledger/ledger.h"
#include "quota/hierarchy.h"

struct session {
    struct hierarchy hierarchy; /* depth 0 until it is open; then it never changes */
    _Atomic bool is_open;
    bool has_started, is_lenient;
    struct hami_env hami; /* as read at the start */
    struct error trouble; /* why it is not open */
};

extern struct session session;

void runtime_lock(void);
bool runtime_trylock(void);
void runtime_unlock(void);

/* The rest need the lock. This one tries once, and says so if it fails. */
bool runtime_start(void);

/* Reports that memory cannot be counted, at most once a minute. True if it must be refused. */
bool runtime_cannot_count(const char *reason);

void session_describe_process(struct slot_params *params);

/* In a forked child: the first trouble is its own to report. */
void session_after_fork(void);
