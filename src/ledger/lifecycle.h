/* How a ledger's file is made, replaced and removed without anyone waiting. Private to this folder.
 *
 * A new file is written under a draft's name and gets its real one only when whole. To retire an old one, a
 * process reads its tenure, finds nobody present, prepares a draft, and swaps the draft's token into the
 * tenure. Whoever opens the file takes the presence lock first and then advances the tenure, so one of the
 * two fails. If the retirer then stops or dies, the next process to come completes a replacement, or cancels
 * a removal. Both act by renaming from or into the draft, which nobody can do once it is gone. */
#pragma once
#include <fcntl.h>

#include "ledger/ledger.h"

/* O_APPEND: in a program that has closed its stdout, another thread's output must not land on the header. */
#define LEDGER_OPEN_FLAGS (O_RDWR | O_APPEND | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY)

extern const struct ledger_layout ledger_layout;

struct ledger_file *ledger_map(int fd, off_t start);
bool ledger_allocate(int fd, size_t offset, size_t size);

/* Fails with EEXIST if another process was quicker. */
bool draft_publish(const char *path, const struct ledger_params *plan);

/* A cache that another library left behind may be mapped by the monitor, so it cannot be replaced. This adds
 * a ledger to it, if it has none. */
bool draft_lodge_in_host(int fd, const char *path, const struct ledger_params *plan, struct error *error);

/* For the holder of a presence lock. False if the path leads to another file by now, or is about to. */
bool draft_begin_tenure(const struct ledger *ledger);
