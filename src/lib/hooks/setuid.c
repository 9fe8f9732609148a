/* A command under root's `run` that permanently becomes another user keeps its quota: just before the change,
 * that one user is added to the ledger's access control list. Safe after vfork. */
#include <dlfcn.h>
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "lib/hooks/exec_env.h"
#include "lib/hooks/hooks.h"
#include "util/clock.h"

/* The kernel's form of the list: little-endian, with its entries in the order of these tags. */
#define ACL_ATTRIBUTE "system.posix_acl_access"
enum {
    ACL_VERSION = 2,
    TAG_OWNER = 0x01,
    TAG_USER = 0x02,
    TAG_GROUP = 0x04,
    TAG_MASK = 0x10,
    TAG_OTHERS = 0x20,
    READ_WRITE = 6,
    ENTRIES_MAX = 256,
    LOCK_ATTEMPTS = 50,
};

struct acl {
    uint32_t version;
    struct acl_entry {
        uint16_t tag, rights;
        uint32_t id;
    } entries[ENTRIES_MAX];
};

static __typeof__(setuid) *next_setuid;
static __typeof__(setreuid) *next_setreuid;
static __typeof__(setresuid) *next_setresuid;

void setuid_hooks_init(void)
{
    if (next_setresuid)
        return;
    next_setuid = next_dlsym(RTLD_NEXT, "setuid");
    next_setreuid = next_dlsym(RTLD_NEXT, "setreuid");
    next_setresuid = next_dlsym(RTLD_NEXT, "setresuid");
}

static struct acl_entry entry_of(uint16_t tag, uint16_t rights, uint32_t id)
{
    return (struct acl_entry){htole16(tag), htole16(rights), htole32(id)};
}

/* Keeps the users who were added before, and grants nothing to others. */
static void add_to_acl(int fd, uid_t user)
{
    struct acl acl;
    ssize_t size = fgetxattr(fd, ACL_ATTRIBUTE, &acl, sizeof acl);
    size_t old_count = size > 0 ? (size - sizeof acl.version) / sizeof *acl.entries : 0, count = 1;
    for (size_t i = 1; i < old_count; i++)
        if (le16toh(acl.entries[i].tag) == TAG_USER && le32toh(acl.entries[i].id) != user)
            acl.entries[count++] = acl.entries[i];
    if (count + 4 > ENTRIES_MAX)
        return;
    acl.version = htole32(ACL_VERSION);
    acl.entries[0] = entry_of(TAG_OWNER, READ_WRITE, UINT32_MAX);
    acl.entries[count++] = entry_of(TAG_USER, READ_WRITE, user);
    acl.entries[count++] = entry_of(TAG_GROUP, 0, UINT32_MAX);
    acl.entries[count++] = entry_of(TAG_MASK, READ_WRITE, UINT32_MAX);
    acl.entries[count++] = entry_of(TAG_OTHERS, 0, UINT32_MAX);
    fsetxattr(fd, ACL_ATTRIBUTE, &acl, sizeof acl.version + count * sizeof *acl.entries, 0);
}

/* If this fails, the user is refused GPU memory later, with the reason. */
static void grant_access(const char *path, void *user)
{
    struct stat status;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return;
    /* In a directory that others can write to, a hard link could lead to any of root's files. */
    if (fstat(fd, &status) == 0 && S_ISREG(status.st_mode) && status.st_uid == 0 && status.st_nlink == 1) {
        for (int i = 0; i < LOCK_ATTEMPTS && flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; i++)
            sleep_ns(MILLISECOND); /* another process is adding a user */
        add_to_acl(fd, *(const uid_t *)user);
    }
    close(fd);
}

/* A change of the effective user alone is temporary: sshd and sudo make one for their own checks. */
static void before_user_change(uid_t real, uid_t effective)
{
    int saved_errno = errno, cancel_state;
    setuid_hooks_init();
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    if (real == effective && real != 0 && real != (uid_t)-1 && geteuid() == 0)
        exec_env_visit_ledgers(grant_access, &real);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
}

EXPORT int setuid(uid_t user)
{
    before_user_change(user, user);
    return next_setuid(user);
}

EXPORT int setreuid(uid_t real, uid_t effective)
{
    before_user_change(real, effective);
    return next_setreuid(real, effective);
}

EXPORT int setresuid(uid_t real, uid_t effective, uid_t saved)
{
    before_user_change(real, effective);
    return next_setresuid(real, effective, saved);
}
