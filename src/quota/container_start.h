/* The variables that a scheduler started the container with. They define its quota, whatever a later process
 * has: sudo and sshd drop variables, and a shell can change them. */
#pragma once
#include "config/env.h"

/* For the library's constructor, after environment_remember. Copies PID 1's variables to a file, because
 * other users may not read /proc/1/environ, and sshd overwrites it with its title. Only a process that has a
 * scheduler's variables, and is PID 1, its child or came from outside, does any work. */
void container_start_record(void);

/* Reads that copy; with `search`, also PID 1's variables, or else those of the oldest ancestor that has a
 * limit. The variables stay empty if none gives a limit. start_id is new for each start of the container, and
 * 0 if the variables are an ancestor's. False only for lack of memory or descriptors. */
bool container_start_read(struct variables *variables, bool search, uint64_t *start_id, struct error *error);
