/* OFD locks: byte locks that belong to an open file description. Such a lock follows the description through
 * dup, fork, mmap and SCM_RIGHTS, and the kernel drops it with the last reference. Nothing here waits. */
#pragma once
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>

#ifndef F_OFD_GETLK /* missing from glibc 2.17 */
#define F_OFD_GETLK 36
#define F_OFD_SETLK 37
#endif

/* The type is F_RDLCK, F_WRLCK or F_UNLCK. */
bool file_lock_byte(int fd, short type, uint64_t offset);

/* Whether any description, this one included, holds a lock in the range: 1 with the start of one such lock,
 * 0, or -1 with errno. */
int file_find_lock(int fd, uint64_t offset, uint64_t length, uint64_t *start);

/* The same, but true if the test fails. */
bool file_range_is_locked(int fd, uint64_t offset, uint64_t length);

/* Whether another description holds a lock on this byte. True if the test fails. */
bool file_byte_is_locked_by_others(int fd, uint64_t offset);

/* Closes a descriptor whose locks are to last as long as this mapping of it, and returns 0. On a stacked file
 * system, such as a container's root, a mapping refers only to the underlying file. There the descriptor has
 * to stay open, and is returned. */
int file_keep_locks(int fd, const void *mapping);
void file_drop_locks(int kept_fd, const void *mapping);

/* A 41-bit number on which all processes that hold this description agree, or 0. It is stored as a lock. */
uint64_t file_description_name(int fd);
