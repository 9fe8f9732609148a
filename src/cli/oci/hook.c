/* A CDI spec's mounts are the same for every container, so the hook creates each container's own three files
 * in a directory on the host, and mounts them one by one: the ledger, /etc/gpuquota.conf and
 * /etc/ld.so.preload. The container thus reaches no directory of the host, and needs no variable. */
#include "cli/oci/oci.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "cli/run/gc.h"
#include "config/file.h"
#include "hami/read.h"
#include "ledger/snapshot.h"
#include "node/quotas.h"
#include "quota/held_file.h"
#include "quota/paths.h"
#include "quota/record.h"
#include "util/clock.h"
#include "util/file.h"

#define RUN_DIR "/run/gpuquota"
#define QUOTAS RUN_DIR "/containers"
#define CONF "gpuquota.conf"
#define PRELOAD "ld.so.preload"
#define ENDED "ended" /* an empty file, from the container's end until its next start */

enum {
    PRELOAD_BYTES_MAX = 16384
};

struct path_text {
    char text[PATH_MAX];
};

static struct path_text path_in(const char *dir, const char *name)
{
    struct path_text path;
    if (!str_format(path.text, sizeof path.text, "%s/%s", dir, name))
        path.text[0] = '\0'; /* so that using it fails */
    return path;
}

static bool write_text(const char *path, int how, const char *text, struct error *error)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | how, 0644);
    bool written = fd >= 0 && write(fd, text, strlen(text)) == (ssize_t)strlen(text);
    if (!written)
        fail(error, "cannot write %s: %s", path, strerror(errno));
    file_close(fd);
    return written;
}

/* Keeps the clean-up from deleting the files of a container that is restarting. Held until the hook exits. */
static bool lock_quotas(void)
{
    int fd = open(RUN_DIR "/containers.lock", O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    return fd >= 0 && flock(fd, LOCK_EX) == 0;
}

static int64_t ended_at(const char *id)
{
    struct stat status;
    if (*id == '.' || stat(path_in(path_in(QUOTAS, id).text, ENDED).text, &status) != 0)
        return 0;
    return status.st_mtim.tv_sec * SECOND + status.st_mtim.tv_nsec;
}

static int has_ended(const struct dirent *entry)
{
    return ended_at(entry->d_name) != 0;
}

static int newest_first(const struct dirent **left, const struct dirent **right)
{
    int64_t a = ended_at((*left)->d_name), b = ended_at((*right)->d_name);
    return (a < b) - (a > b);
}

static void remove_old_dirs(void)
{
    struct dirent **ended = NULL;
    int count = scandir(QUOTAS, &ended, has_ended, newest_first);
    for (int i = 0; i < count; i++) {
        if (i >= KEPT_MAX || time(NULL) - ended_at(ended[i]->d_name) / SECOND >= KEPT_HOURS * 3600)
            remove_flat_directory(path_in(QUOTAS, ended[i]->d_name).text);
        free(ended[i]);
    }
    free(ended);
}

/* Any user in the container may write the ledger, so the directory's mode keeps the host's users out. A
 * rootless engine cannot write under /run, and gets a directory in the bundle, which is deleted with the
 * container. */
static bool make_dir(const struct oci_container *container, struct path_text *dir, struct error *error)
{
    mkdir(RUN_DIR, 0755);
    mkdir(QUOTAS, 0755);
    if (access(QUOTAS, W_OK) == 0 && lock_quotas()) {
        *dir = path_in(QUOTAS, container->id);
        unlink(path_in(dir->text, ENDED).text);
        remove_old_dirs();
    } else {
        *dir = path_in(container->bundle, "gpuquota");
    }
    return mkdir(dir->text, 0700) == 0 || errno == EEXIST ||
           fail(error, "cannot create %s: %s", dir->text, strerror(errno));
}

/* The runtime has not changed the root yet, so the host's paths are still valid afterwards. */
static bool enter_mounts(const struct oci_container *container, struct error *error)
{
    char path[64];
    str_format(path, sizeof path, "/proc/%d/ns/mnt", container->pid);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    struct stat theirs, ours;
    if (fd < 0 || fstat(fd, &theirs) != 0 || stat("/proc/self/ns/mnt", &ours) != 0)
        return fail(error, "cannot find the container's mounts at %s: %s", path, strerror(errno));
    bool entered = theirs.st_ino == ours.st_ino
                       ? fail(error, "the container has no mount namespace of its own")
                       : setns(fd, CLONE_NEWNS) == 0 ||
                             fail(error, "cannot enter the container's mounts: %s", strerror(errno));
    close(fd);
    return entered;
}

/* Changes to a top-level directory of the image, and creates a regular file there if it is missing. Symbolic
 * links in the image are refused, because they would be followed on the host. */
static bool go_to_mount_point(const char *root, const char *dir, const char *name, struct error *error)
{
    struct path_text path = path_in(root, dir);
    mkdir(path.text, 0755);
    int fd = open(path.text, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    bool is_there = fd >= 0 && fchdir(fd) == 0;
    if (!is_there)
        fail(error, "the image's /%s must be a directory, and no link: %s", dir, strerror(errno));
    file_close(fd);
    struct stat status;
    if (is_there && lstat(name, &status) == 0)
        return S_ISREG(status.st_mode) ||
               fail(error, "the image's /%s/%s must be a plain file, and no link", dir, name);
    return is_there && write_text(name, O_EXCL, "", error);
}

static bool mount_here(const char *dir, const char *name, unsigned long flags, struct error *error)
{
    flags |= MS_BIND | MS_REMOUNT | MS_NOSUID | MS_NODEV | MS_NOEXEC;
    return (mount(path_in(dir, name).text, name, NULL, MS_BIND, NULL) == 0 &&
            mount(NULL, name, NULL, flags, NULL) == 0) ||
           fail(error, "cannot mount %s/%s in the container: %s", dir, name, strerror(errno));
}

/* The image's own preloads stay, after ours. */
static bool mount_preload(const char *root, const char *dir, struct error *error)
{
    static char list[sizeof CONTAINER_LIBRARY + PRELOAD_BYTES_MAX + 2] = CONTAINER_LIBRARY "\n";
    if (!go_to_mount_point(root, "etc", PRELOAD, error))
        return false;
    ssize_t length = file_read(PRELOAD, list + sizeof CONTAINER_LIBRARY, PRELOAD_BYTES_MAX + 2);
    if (length < 0)
        return fail(error, "cannot read the image's /etc/" PRELOAD ": %s", strerror(errno));
    if (length > PRELOAD_BYTES_MAX)
        return fail(error, "the image's /etc/" PRELOAD " is larger than %d bytes", PRELOAD_BYTES_MAX);
    return write_text(path_in(dir, PRELOAD).text, O_TRUNC, list, error) &&
           mount_here(dir, PRELOAD, MS_RDONLY, error);
}

/* A restarted container keeps its history, and its limits are reset to its presets. */
static bool write_ledger(const char *dir, struct error *error)
{
    static struct settings settings;
    struct ledger ledger;
    struct ledger_params params = {&settings.limits, "", 0666, false};
    struct path_text path = path_in(dir, CDI_LEDGER);
    if (!settings_from_file(path_in(dir, CONF).text, &settings, error))
        return fail(error, "the presets do not go together: %s", error->text);
    if (!ledger_open(&ledger, locate_ledger(path.text), &params, error) &&
        (unlink(path.text) != 0 || !ledger_open(&ledger, locate_ledger(path.text), &params, error)))
        return false;
    ledger_change_limits(&ledger, &settings.limits, LIMITS_FORCE);
    ledger_close(&ledger);
    return true;
}

static bool is_mounted_here(const char *dir, const char *name)
{
    uint64_t source = path_identity(path_in(dir, name).text);
    return source && source == path_identity(name);
}

bool oci_hook_create(const char *id, const char *setting, struct error *error)
{
    static struct oci_container container;
    struct path_text dir;
    umask(022);
    if (!oci_read_state(&container, id, error) || !oci_find_root(&container, error) ||
        !enter_mounts(&container, error) || !make_dir(&container, &dir, error) ||
        !go_to_mount_point(container.root, "etc", CONF, error))
        return false;
    struct path_text conf = path_in(dir.text, CONF);
    bool is_first = !is_mounted_here(dir.text, CONF);
    if (is_first &&
        !write_text(conf.text, O_TRUNC, "GPUQUOTA_LEDGER=/" CONTAINER_DIR "/" CDI_LEDGER "\n", error))
        return false;
    if (!write_text(conf.text, O_APPEND, setting, error) || !write_text(conf.text, O_APPEND, "\n", error) ||
        !write_ledger(dir.text, error))
        return false;
    return !is_first ||
           (mount_here(dir.text, CONF, MS_RDONLY, error) && mount_preload(container.root, dir.text, error) &&
            go_to_mount_point(container.root, CONTAINER_DIR, CDI_LEDGER, error) &&
            mount_here(dir.text, CDI_LEDGER, 0, error));
}

/* A container's processes end by SIGKILL, and so leave their files. A walk deletes the dead ones. */
static void clean_node_dir(const char *node_dir, const struct quota_snapshot *quota)
{
    node_dir_walk(node_dir, RECORD_SUFFIX, NULL, NULL);
    for (size_t i = 0; i < quota->gpu_count; i++)
        node_dir_walk(node_dir, held_file_suffix(&quota->gpus[i].id).text, NULL, NULL);
}

bool oci_hook_stop(const char *id, const char *node_dir, struct error *error)
{
    static struct oci_container container;
    if (!oci_read_state(&container, id, error))
        return false;
    struct path_text dir = path_in(QUOTAS, container.id);
    if (!lock_quotas())
        return true; /* a rootless engine: the directory is in the bundle */
    bool good = true;
    static struct quota_snapshot quota;
    struct error ignored;
    bool is_read = snapshot_read(&quota, locate_ledger(path_in(dir.text, CDI_LEDGER).text),
                                 &(struct ctl_file){.fd = -1}, SNAPSHOT_NO_PIDS, &ignored);
    if (is_read && node_dir)
        clean_node_dir(node_dir, &quota);
    if (is_read && (quota.gpu_count || quota.has_uncounted))
        good = write_text(path_in(dir.text, ENDED).text, O_TRUNC, "", error);
    else
        remove_flat_directory(dir.text);
    snapshot_free(&quota);
    remove_old_dirs();
    return good;
}
