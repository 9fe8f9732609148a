/* Which process made a client, and what its PID is in the eyes of the caller. */
#pragma once

#include "tables.h"

#include <stdbool.h>

/* The calling process and thread. */
struct identity own_identity(void);
bool same_process(const struct identity *one, const struct identity *other);
bool in_host_namespace(const struct identity *process);
/* The PID in the viewer's namespace; 0 if it has none there. The viewer is the calling process. */
uint32_t visible_pid(const struct identity *process, const struct identity *viewer);
/* The same, but the id of the client's thread where the driver's translation has that flaw. */
uint32_t translated_pid(const struct identity *process, const struct identity *viewer);
uint32_t host_pid(const struct identity *process, const struct identity *viewer);
