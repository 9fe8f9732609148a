/* Opening, reading and identifying files. */
#pragma once
#include <dirent.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/types.h>

/* For a file in a directory that others may write to: it could be a link, a FIFO or a terminal. */
#define O_UNTRUSTED (O_NOFOLLOW | O_NONBLOCK | O_NOCTTY)

/* open with O_CLOEXEC. The result is never 0, 1 or 2, where the program's own input and output would go. */
int file_open(const char *path, int flags, mode_t mode);
void file_close(int fd); /* keeps errno, and accepts -1 */

/* fopen for reading, and opendir, through file_open. */
FILE *file_open_stream(const char *path);
DIR *file_open_directory(const char *path);

/* Reads up to size - 1 bytes and terminates them. Returns the length, or -1 with errno. */
ssize_t file_read(const char *path, char *text, size_t size);

/* Passes each line of a file, without its newline, to `matches` until that returns true. False if none does,
 * or the file cannot be read. The line may be modified. */
bool file_find_line(const char *path, bool (*matches)(char *line, void *context), void *context);

/* Allocates disk space, and extends the file if need be, so that a mapping of the range cannot raise SIGBUS.
 * Beyond `ulimit -f` it fails with EFBIG, without SIGXFSZ. */
bool file_allocate(int fd, off_t offset, size_t size);

/* A hash of the device and inode; 0 if there is no such file. */
uint64_t file_identity(int fd);
uint64_t path_identity(const char *path);

/* Deletes the files in a directory, and then the directory. */
void remove_flat_directory(const char *path);
