#include "util/file.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "util/hash.h"

void file_close(int fd)
{
    int saved_errno = errno;
    if (fd >= 0)
        close(fd);
    errno = saved_errno;
}

int file_open(const char *path, int flags, mode_t mode)
{
    /* Closed standard descriptors are filled meanwhile with O_PATH ones, on which reads and writes fail just
     * the same. Otherwise another thread could write to our file before it is moved. */
    struct pollfd standard[] = {{.fd = STDIN_FILENO}, {.fd = STDOUT_FILENO}, {.fd = STDERR_FILENO}};
    int placeholders[] = {-1, -1, -1};
    poll(standard, 3, 0);
    for (int i = 0; i < 3; i++)
        if (standard[i].revents & POLLNVAL)
            placeholders[i] = open("/", O_PATH | O_CLOEXEC);
    int fd = open(path, flags | O_CLOEXEC, mode);
    if (fd >= 0 && fd <= STDERR_FILENO) { /* another thread has just closed it */
        int low = fd;
        fd = fcntl(low, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
        file_close(low);
    }
    /* The program may have put a file of its own there with dup2. */
    for (int i = 0, saved_errno = errno; i < 3; i++, errno = saved_errno)
        if (placeholders[i] >= 0 &&
            (fcntl(placeholders[i], F_GETFL) & (O_PATH | O_RDWR | O_WRONLY)) == O_PATH)
            close(placeholders[i]);
    return fd;
}

FILE *file_open_stream(const char *path)
{
    int fd = file_open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY, 0);
    FILE *stream = fd < 0 ? NULL : fdopen(fd, "r");
    if (!stream)
        file_close(fd);
    return stream;
}

DIR *file_open_directory(const char *path)
{
    int fd = file_open(path, O_RDONLY | O_DIRECTORY, 0);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (!listing)
        file_close(fd);
    return listing;
}

ssize_t file_read(const char *path, char *text, size_t size)
{
    int fd = file_open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY, 0);
    if (fd < 0)
        return -1;
    size_t length = 0;
    ssize_t got = 1;
    while (length < size - 1 && (got = read(fd, text + length, size - 1 - length)) > 0)
        length += (size_t)got;
    file_close(fd);
    text[length] = '\0';
    return got < 0 ? -1 : (ssize_t)length;
}

bool file_find_line(const char *path, bool (*matches)(char *line, void *context), void *context)
{
    FILE *file = file_open_stream(path);
    if (!file)
        return false;
    char *line = NULL;
    size_t capacity = 0;
    bool found = false;
    while (!found && getline(&line, &capacity, file) > 0) {
        *strchrnul(line, '\n') = '\0';
        found = matches(line, context);
    }
    free(line);
    fclose(file);
    return found;
}

bool file_allocate(int fd, off_t offset, size_t size)
{
    struct rlimit limit;
    struct stat status;
    off_t end = offset + (off_t)size;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < (rlim_t)end &&
        (fstat(fd, &status) != 0 || status.st_size < end)) {
        errno = EFBIG;
        return false;
    }
    /* Where the file system cannot allocate, libc writes instead, which it refuses to do with O_APPEND. */
    do
        errno = posix_fallocate(fd, offset, (off_t)size);
    while (errno == EINTR ||
           (errno == EBADF && fcntl(fd, F_GETFL) & O_APPEND && fcntl(fd, F_SETFL, O_NONBLOCK) == 0));
    return errno == 0;
}

static uint64_t identity_of(const struct stat *status)
{
    uint64_t parts[] = {status->st_dev, status->st_ino};
    return hash_bytes(parts, sizeof parts);
}

uint64_t file_identity(int fd)
{
    struct stat status;
    return fstat(fd, &status) == 0 ? identity_of(&status) : 0;
}

uint64_t path_identity(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 ? identity_of(&status) : 0;
}

void remove_flat_directory(const char *path)
{
    DIR *listing = file_open_directory(path);
    if (!listing)
        return;
    for (struct dirent *entry; (entry = readdir(listing));)
        unlinkat(dirfd(listing), entry->d_name, 0);
    closedir(listing);
    rmdir(path);
}
