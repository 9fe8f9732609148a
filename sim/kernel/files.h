/* Open files. Each open of a node has an id, kept as its file offset, and an OFD read lock on the byte of
 * that number. Linux carries both through dup, fork, exec and SCM_RIGHTS, and drops the lock with the last
 * reference. What a file owned is freed by the first caller that could tell the difference. */
#pragma once

#include "objects.h"

/* 0 if no id could be given. */
uint32_t file_id_of(int fd);
/* The id of a descriptor that must be open on /dev/nvidiactl, or 0. */
uint32_t control_file_id(int fd);
/* The file's row, made when it first comes to own something. */
uint32_t file_ensure(struct txn *txn, uint32_t file_id, int node);
/* REGISTER_FD. Returns 0 or an errno. */
int file_link(int fd, int node, int control_fd);
bool process_has_open(uint32_t gpu);

void reap_closed_files(void);
/* As above on a machine with few files; with many, passes are spaced out to a twentieth of the time. */
bool reap_if_cheap(void); /* true if it always is */
/* As above, and only if the last pass was some milliseconds ago. */
void reap_if_stale(void);
