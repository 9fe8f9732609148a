/* Makes the driver's files exist, and its nodes look like character devices. */
#include "next.h"

#include <fcntl.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>
#include <unistd.h>

enum {
    NVIDIA_MAJOR = 195,
    UVM_MAJOR = 511
};

static dev_t device_number(int node)
{
    return node == NODE_UVM ? makedev(UVM_MAJOR, 0) : makedev(NVIDIA_MAJOR, node);
}

/* On 64-bit Linux, struct stat64 is struct stat. */
static int disguise(int result, void *buffer)
{
    struct stat *status = buffer;
    int node = result == 0 ? gpusim_node_of(status) : NODE_NONE;
    if (node != NODE_NONE) {
        status->st_mode = S_IFCHR | (status->st_mode & ~S_IFMT);
        status->st_rdev = device_number(node);
        status->st_size = 0;
    }
    return result;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): `arguments` brings its own */
#define DEFINE(name, parameters, arguments)            \
    EXPORT int name parameters;                        \
    int name parameters                                \
    {                                                  \
        return disguise(NEXT(name) arguments, status); \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

/* The __xstat family is what programs built for glibc before 2.33 call. Later ones keep it only as an old
 * version, which dlsym does not find, so it is served by the newer function wherever that exists. */
#define DEFINE_OLD(name, newer, parameters, ...)                                                            \
    EXPORT int name parameters;                                                                             \
    int name parameters                                                                                     \
    {                                                                                                       \
        return disguise(NEXT(newer) ? NEXT(newer)(__VA_ARGS__) : NEXT(name)(version, __VA_ARGS__), status); \
    }

#define DEFINE_STATS(bits)                                                                                \
    DEFINE(stat##bits, (const char *path, struct stat##bits *status), (REDIRECTED(path), status))         \
    DEFINE(lstat##bits, (const char *path, struct stat##bits *status), (REDIRECTED(path), status))        \
    DEFINE(fstat##bits, (int fd, struct stat##bits *status), (fd, status))                                \
    DEFINE(fstatat##bits, (int folder, const char *path, struct stat##bits *status, int flags),           \
           (folder, REDIRECTED(path), status, flags))                                                     \
    DEFINE_OLD(__xstat##bits, stat##bits, (int version, const char *path, struct stat##bits *status),     \
               REDIRECTED(path), status)                                                                  \
    DEFINE_OLD(__lxstat##bits, lstat##bits, (int version, const char *path, struct stat##bits *status),   \
               REDIRECTED(path), status)                                                                  \
    DEFINE_OLD(__fxstat##bits, fstat##bits, (int version, int fd, struct stat##bits *status), fd, status) \
    DEFINE_OLD(__fxstatat##bits, fstatat##bits,                                                           \
               (int version, int folder, const char *path, struct stat##bits *status, int flags), folder, \
               REDIRECTED(path), status, flags)

DEFINE_STATS()
DEFINE_STATS(64)

#ifdef STATX_TYPE
EXPORT int statx(int folder, const char *path, int flags, unsigned int mask, struct statx *status)
{
    int result = NEXT(statx)(folder, REDIRECTED(path), flags, mask, status);
    if (result != 0)
        return result;
    struct stat plain = {.st_dev = makedev(status->stx_dev_major, status->stx_dev_minor),
                         .st_ino = status->stx_ino,
                         .st_mode = status->stx_mode,
                         .st_size = (off_t)status->stx_size};
    disguise(0, &plain);
    if (plain.st_mode != status->stx_mode) {
        status->stx_mode = plain.st_mode;
        status->stx_size = 0;
        status->stx_rdev_major = major(plain.st_rdev);
        status->stx_rdev_minor = minor(plain.st_rdev);
    }
    return 0;
}
#endif

EXPORT int access(const char *path, int mode)
{
    return NEXT(access)(REDIRECTED(path), mode);
}

EXPORT int euidaccess(const char *path, int mode)
{
    return NEXT(euidaccess)(REDIRECTED(path), mode);
}

EXPORT int eaccess(const char *path, int mode)
{
    return NEXT(eaccess)(REDIRECTED(path), mode);
}

EXPORT int faccessat(int folder, const char *path, int mode, int flags)
{
    return NEXT(faccessat)(folder, REDIRECTED(path), mode, flags);
}

/* For ls -l, which asks for access lists and security labels. */
EXPORT ssize_t getxattr(const char *path, const char *name, void *value, size_t size)
{
    return NEXT(getxattr)(REDIRECTED(path), name, value, size);
}

EXPORT ssize_t lgetxattr(const char *path, const char *name, void *value, size_t size)
{
    return NEXT(lgetxattr)(REDIRECTED(path), name, value, size);
}
