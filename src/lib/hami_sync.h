/* Under HAMi, Volcano or KAI: keeps their cache file as a mirror of the ledger, and follows what their
 * monitor writes there. The limits never depend on the mirror. This is all that the preload needs. */
#pragma once

/* Call it once the session is open, without its lock, with a descriptor of the driver's. Acts only once. */
void mirror_start(int fd);
