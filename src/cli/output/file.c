#include "cli/output/file.h"

#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/magic.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "util/file.h"
#include "util/hash.h"
#include "util/str.h"

enum {
    LINKS_MAX = 40
};

static int directory_length(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? (int)(slash + 1 - path) : 0;
}

static bool is_in_procfs(const char *path)
{
    char directory[PATH_MAX + 1];
    struct statfs system;
    str_format(directory, sizeof directory, "%.*s.", directory_length(path), path);
    return statfs(directory, &system) == 0 && system.f_type == PROC_SUPER_MAGIC;
}

/* Unlike realpath, this follows a link whose target does not exist yet, and stops at /proc/PID/fd/N. */
static bool follow_links(const char *path, char target[PATH_MAX])
{
    char link[PATH_MAX];
    bool fits = str_copy(target, PATH_MAX, path);
    for (int count = 0; fits && count < LINKS_MAX; count++) {
        ssize_t length = readlink(target, link, sizeof link - 1);
        if (length < 0 || is_in_procfs(target))
            return true;
        link[length] = '\0';
        int kept = *link == '/' ? 0 : directory_length(target);
        fits = str_copy(target + kept, PATH_MAX - kept, link);
    }
    errno = fits ? ELOOP : ENAMETOOLONG;
    return false;
}

static int create_beside(const char *path, char temporary[PATH_MAX], mode_t mode)
{
    str_format(temporary, PATH_MAX, "%.*s.gpuquota-%016" PRIx64 ".tmp", directory_length(path), path,
               random_u64());
    return open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
}

/* Closes the descriptor. Exceeding `ulimit -f` is an error here, not a fatal signal. */
static bool write_and_close(int fd, const char *bytes, size_t size, bool should_sync)
{
    sighandler_t previous = signal(SIGXFSZ, SIG_IGN);
    for (ssize_t written; size && (written = write(fd, bytes, size)) > 0; size -= written)
        bytes += written;
    int cause = size || (should_sync && fsync(fd) != 0) ? errno : 0;
    signal(SIGXFSZ, previous);
    if (close(fd) != 0 && !cause)
        return false;
    errno = cause;
    return !cause;
}

bool replace_file(const char *path, const void *bytes, size_t size)
{
    char temporary[PATH_MAX];
    struct stat old;
    bool exists = stat(path, &old) == 0;
    int fd = create_beside(path, temporary, exists ? 0600 : 0666);
    if (fd < 0)
        return false;
    if (exists) /* the rights of a group that we cannot keep must not pass to ours */
        fchmod(fd, old.st_mode &
                       (fchown(fd, old.st_uid, old.st_gid) == 0 || fchown(fd, (uid_t)-1, old.st_gid) == 0
                            ? 0777
                            : 0707));
    if (write_and_close(fd, bytes, size, exists) && rename(temporary, path) == 0)
        return true;
    int cause = errno;
    unlink(temporary);
    errno = cause;
    return false;
}

static bool has_extension(const char *path, const char *extension)
{
    const char *dot = strrchr(path, '.');
    return dot && strcasecmp(dot, extension) == 0;
}

bool path_is_html(const char *path)
{
    return has_extension(path, ".html") || has_extension(path, ".htm");
}

static bool is_input(const char *path, char *const *words)
{
    uint64_t identity = path_identity(path);
    for (; words && *words; words++) {
        const char *equals = strchr(*words, '=');
        if (path_identity(*words) == identity || (equals && path_identity(equals + 1) == identity))
            return true;
    }
    return file_identity(STDIN_FILENO) == identity;
}

/* Why an existing file must be kept, or NULL. */
static const char *reason_to_keep(const struct output_file *output, const char *target, char *const *inputs)
{
    char start[512] = "";
    file_read(target, start, sizeof start);
    if (output->is_ours(start))
        return NULL;
    if (str_starts_with(start, "#!") || str_starts_with(start, ELFMAG))
        return "it is a program";
    if (is_input(target, inputs))
        return "it is also the command or one of its inputs";
    if (!has_extension(target, ".json") && !path_is_html(target))
        return "gpuquota did not write it";
    return NULL;
}

static bool fail_to_write(const struct output_file *output, struct error *error)
{
    return fail(error, "cannot write %s: %s", output->path, strerror(errno));
}

/* Our own stdout or stderr is duplicated, so that both writers share one file position. */
static int open_in_place(const char *path)
{
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++)
        if (file_identity(fd) == path_identity(path) && (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDONLY)
            return fcntl(fd, F_DUPFD_CLOEXEC, 0);
    return open(path, O_WRONLY | O_APPEND | O_CLOEXEC | O_NOCTTY);
}

bool output_prepare(struct output_file *output, char *const *inputs, struct error *error)
{
    char target[PATH_MAX], temporary[PATH_MAX];
    output->direct_fd = -1;
    bool exists = stat(output->path, &output->before) == 0;
    if ((!exists && errno != ENOENT) || !follow_links(output->path, target))
        return fail_to_write(output, error);
    if (!exists) {
        int fd = create_beside(target, temporary, 0600);
        return fd >= 0 ? (close(fd), unlink(temporary), true) : fail_to_write(output, error);
    }
    uint64_t identity = path_identity(target);
    if (!S_ISREG(output->before.st_mode) || is_in_procfs(target) ||
        identity == file_identity(STDOUT_FILENO) || identity == file_identity(STDERR_FILENO))
        return (output->direct_fd = open_in_place(target)) >= 0 || fail_to_write(output, error);
    const char *reason = output->before.st_size ? reason_to_keep(output, target, inputs) : NULL;
    if (reason)
        return fail(error, "%s will not be replaced, because %s; name another file or remove this one",
                    output->path, reason);
    return access(target, W_OK) == 0 || fail_to_write(output, error);
}

bool output_is_same(const struct output_file *one, const struct output_file *other)
{
    char targets[2][PATH_MAX], names[2][NAME_MAX + 1];
    for (int i = 0; i < 2; i++) {
        const struct output_file *output = i ? other : one;
        if (output->direct_fd >= 0 || !follow_links(output->path, targets[i]))
            return false;
        int length = directory_length(targets[i]);
        str_copy(names[i], sizeof names[i], targets[i] + length);
        str_copy(targets[i] + length, PATH_MAX - length, ".");
    }
    return strcmp(names[0], names[1]) == 0 && path_identity(targets[0]) == path_identity(targets[1]);
}

bool output_begin(struct output_file *output, struct error *error)
{
    return (output->stream = open_memstream(&output->bytes, &output->size)) || fail_to_write(output, error);
}

static bool was_written_meanwhile(const struct output_file *output, const char *target)
{
    const struct stat *before = &output->before;
    struct stat now;
    char start[512] = "";
    return stat(target, &now) == 0 && now.st_size &&
           (now.st_ino != before->st_ino || now.st_size != before->st_size ||
            memcmp(&now.st_mtim, &before->st_mtim, sizeof now.st_mtim) != 0) &&
           (file_read(target, start, sizeof start) < 0 || !output->is_ours(start));
}

static bool store(struct output_file *output, struct error *error)
{
    char target[PATH_MAX];
    int fd = output->direct_fd;
    if (fd < 0) {
        if (!follow_links(output->path, target))
            return fail_to_write(output, error);
        if (was_written_meanwhile(output, target))
            return fail(error, "%s was not replaced, because another program has written it meanwhile",
                        output->path);
        if (replace_file(target, output->bytes, output->size))
            return true;
        /* A file that is a mount point, or is in a directory that we cannot change, can only be rewritten. */
        if (output->before.st_ino && (errno == EBUSY || errno == EACCES || errno == EPERM || errno == EROFS))
            fd = open(target, O_WRONLY | O_TRUNC | O_CLOEXEC);
    }
    return (fd >= 0 && write_and_close(fd, output->bytes, output->size, false)) ||
           fail_to_write(output, error);
}

bool output_commit(struct output_file *output, struct error *error)
{
    bool is_stored = fflush(output->stream) == 0 && !ferror(output->stream) ? store(output, error)
                                                                            : fail_to_write(output, error);
    output_abandon(output);
    return is_stored;
}

void output_abandon(struct output_file *output)
{
    fclose(output->stream);
    free(output->bytes);
}
