#include "quota/container_start.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

#include "hami/env.h"
#include "quota/scheduler.h"
#include "util/file.h"
#include "util/hash.h"
#include "util/proc.h"

enum {
    SHORT_PATH = 64,
};

/* /tmp goes with the container. /dev/shm, which may outlive it, is for a read-only root. */
static const char *const directories[] = {"/tmp", "/dev/shm"};

/* 0 without /proc. */
static uint64_t current_start_id(void)
{
    struct task_state init;
    struct stat namespace;
    if (stat("/proc/self/ns/pid", &namespace) != 0 || !read_task_state("1", &init))
        return 0;
    uint64_t parts[] = {namespace.st_ino, init.start_ticks};
    return hash_bytes(parts, sizeof parts);
}

static void record_path(const char *directory, uint64_t start_id, char path[SHORT_PATH])
{
    str_format(path, SHORT_PATH, "%s/.gpuquota-start-%016" PRIx64, directory, start_id);
}

/* A record counts if root or PID 1's user wrote it. A setuid program takes paths from root alone. */
static bool find_record(uint64_t start_id, char path[SHORT_PATH])
{
    struct stat record, init;
    for (size_t i = 0; start_id && i < COUNT_OF(directories); i++) {
        record_path(directories[i], start_id, path);
        if (lstat(path, &record) == 0 && S_ISREG(record.st_mode) &&
            (record.st_uid == 0 ||
             (!getauxval(AT_SECURE) && stat("/proc/1", &init) == 0 && init.st_uid == record.st_uid)))
            return true;
    }
    return false;
}

/* On failure errno is 0 if the file was read but gives no limit. */
static bool read_if_limited(struct variables *variables, const char *path)
{
    if (!variables_read(variables, path, '\0'))
        return false;
    for (size_t at = 0; at < variables->size; at += strlen(variables->text + at) + 1)
        if (hami_variable_sets_a_limit(variables->text + at))
            return true;
    variables_free(variables);
    errno = 0;
    return false;
}

/* Containers may share a PID namespace, so a process with another root directory is passed over. */
static bool read_process(struct variables *variables, int32_t pid)
{
    char path[SHORT_PATH];
    str_format(path, sizeof path, "/proc/%d/root", (int)pid);
    errno = 0;
    if (path_identity(path) != path_identity("/"))
        return false;
    str_format(path, sizeof path, "/proc/%d/environ", (int)pid);
    return read_if_limited(variables, path);
}

/* The other variables may hold secrets, and every user can read the record. */
static size_t keep_only_settings(struct variables *variables)
{
    size_t kept = 0;
    for (size_t at = 0, size; at < variables->size; at += size) {
        const char *entry = variables->text + at;
        size = strlen(entry) + 1;
        if (hami_is_variable(entry) || str_starts_with(entry, SETTING_PREFIX) ||
            str_starts_with(entry, HAMI_GPU_LIST "=")) {
            memmove(variables->text + kept, entry, size);
            kept += size;
        }
    }
    return kept;
}

static bool write_record(const char *path, const char *text, size_t size)
{
    int fd = file_open(path, O_WRONLY | O_CREAT | O_EXCL, 0644);
    if (fd < 0)
        return errno == EEXIST;
    bool is_written =
        fchmod(fd, 0644) == 0 && file_allocate(fd, 0, size) && write(fd, text, size) == (ssize_t)size;
    file_close(fd);
    if (!is_written)
        unlink(path);
    return is_written;
}

void container_start_record(void)
{
    char *const *entry = environment_remembered();
    while (*entry && !hami_variable_sets_a_limit(*entry))
        entry++;
    /* Below a static PID 1 or a static service manager, root's programs are the last that can read it. */
    if ((!*entry && !scheduler_library_is_loaded()) || (getppid() > 1 && geteuid() != 0))
        return;
    char path[SHORT_PATH];
    struct variables variables;
    uint64_t start_id = current_start_id();
    if (!start_id || find_record(start_id, path) || !read_process(&variables, 1))
        return;
    size_t size = keep_only_settings(&variables);
    for (size_t i = 0; i < COUNT_OF(directories); i++) {
        record_path(directories[i], start_id, path);
        if (write_record(path, variables.text, size))
            break;
    }
    variables_free(&variables);
}

static bool is_transient(int reason)
{
    return reason == EMFILE || reason == ENFILE || reason == ENOMEM;
}

/* For a container that shares its PID namespace, and for a shell on the host. */
static bool keep_older(int32_t ancestor, void *variables)
{
    struct variables older;
    if (read_process(&older, ancestor)) {
        variables_free(variables);
        *(struct variables *)variables = older;
    }
    return true;
}

bool container_start_read(struct variables *variables, bool search, uint64_t *start_id, struct error *error)
{
    char path[SHORT_PATH];
    *variables = (struct variables){0};
    errno = 0;
    *start_id = current_start_id();
    bool has_failed = search && !*start_id && is_transient(errno);
    if (!has_failed && find_record(*start_id, path)) {
        if (read_if_limited(variables, path))
            return true;
        has_failed = is_transient(errno);
    }
    if (!has_failed && search && !getauxval(AT_SECURE)) {
        if (read_process(variables, 1))
            return true;
        has_failed = is_transient(errno);
        if (!has_failed)
            proc_walk_ancestors(keep_older, variables);
    }
    *start_id = 0;
    return !has_failed || fail(error, "cannot read the variables that the container was started with: %s",
                               errno_text(errno));
}
