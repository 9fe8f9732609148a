/* Small files, and byte locks that belong to an open file description. Such a lock follows the description
 * through dup, fork, mmap and SCM_RIGHTS, and the kernel drops it with the last reference. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* Reads up to size - 1 bytes and terminates them. Returns the length, or -1 with errno. */
ssize_t file_read(const char *path, char *text, size_t size);

/* Names the inode behind a descriptor; 0 if there is none. */
uint64_t file_identity(int fd);
uint64_t path_identity(const char *path);

/* Closes a descriptor whose locks are to last as long as this mapping of it, and returns 0. On a stacked file
 * system, such as a container's root, a mapping keeps only the file beneath: there the descriptor stays open,
 * and is returned. */
int file_keep_locks(int fd, const void *mapping);
void file_drop_locks(int kept_fd, const void *mapping);

/* The type is F_RDLCK, F_WRLCK or F_UNLCK. Never waits. */
bool file_lock_byte(int fd, short type, uint64_t offset);

/* Whether any description, this one included, holds a lock in the range. True when in doubt. */
bool file_range_is_locked(int fd, uint64_t offset, uint64_t length);

/* A number of 41 bits that every process holding this open description agrees on, or 0. It is kept as
 * a lock. */
uint64_t file_description_name(int fd);

uint64_t random_u64(void);
