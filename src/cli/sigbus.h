#pragma once

/* Any member of a quota can cut its ledger short, and touching a mapping beyond its file's end raises SIGBUS.
 * After this call, such pages are zeros of our own. The library cannot do the same: it takes no signal. */
void sigbus_map_zeros(void);
