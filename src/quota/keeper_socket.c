#include "quota/keeper_socket.h"

#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "util/clock.h"
#include "util/file.h"
#include "util/hash.h"
#include "util/proc.h"
#include "util/str.h"

enum {
    KEEPERS_MAX = 256, /* of one ledger: each run of that name has one */
    ANCESTORS_MAX = 1024,
    REQUEST_TIMEOUT_MS = 1000,
};

#define ANSWER_TIMEOUT (10 * SECOND)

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

void grant_ledger_access(const char *path, uid_t user)
{
    struct stat status;
    int fd = file_open(path, O_RDONLY | O_UNTRUSTED, 0);
    if (fd < 0)
        return;
    /* In a directory that others can write to, a hard link could lead to any of root's files. */
    if (fstat(fd, &status) == 0 && S_ISREG(status.st_mode) && status.st_uid == 0 && status.st_nlink == 1) {
        for (int i = 0; i < LOCK_ATTEMPTS && flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; i++)
            sleep_ns(MILLISECOND); /* another process is adding a user */
        add_to_acl(fd, user);
    }
    close(fd);
}

static struct sockaddr_un keeper_address(const char *path, int number)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    str_format(address.sun_path + 1, sizeof address.sun_path - 1, "gpuquota-%016" PRIx64 "-%d",
               hash_bytes(path, strlen(path)), number);
    return address;
}

static int new_socket(void)
{
    return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
}

static bool read_peer(int fd, struct ucred *peer)
{
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, peer, &(socklen_t){sizeof *peer}) == 0;
}

/* Tries each keeper of the ledger until one answers, which only this process's own does. Any user can listen
 * at such an address, so only root and this user are waited for. */
static void send_request(const char *path, char request)
{
    int64_t deadline = clock_ns(CLOCK_MONOTONIC) + ANSWER_TIMEOUT;
    bool is_answered = false;
    for (int number = 0; number < KEEPERS_MAX && !is_answered; number++) {
        struct sockaddr_un address = keeper_address(path, number);
        struct ucred peer;
        int fd = new_socket();
        if (connect(fd, (struct sockaddr *)&address, sizeof address) == 0 &&
            send(fd, &request, 1, MSG_NOSIGNAL) == 1 && read_peer(fd, &peer) &&
            (peer.uid == 0 || peer.uid == geteuid())) {
            while (poll(&(struct pollfd){fd, POLLIN, 0}, 1, milliseconds_until(deadline)) < 0 &&
                   errno == EINTR) {
            }
            is_answered = read(fd, &(char){0}, 1) == 1;
        }
        file_close(fd);
    }
}

void keeper_request_access(const char *path)
{
    int fd = file_open(path, O_RDWR | O_UNTRUSTED, 0);
    if (fd < 0 && errno == EACCES)
        send_request(path, REQUEST_ACCESS);
    file_close(fd);
}

void keeper_note_escape(const char *path)
{
    send_request(path, REQUEST_NOTE_ESCAPE);
}

int keeper_socket_listen(const char *path)
{
    int fd = new_socket();
    for (int number = 0; fd >= 0 && number < KEEPERS_MAX; number++) {
        struct sockaddr_un address = keeper_address(path, number);
        if (bind(fd, (struct sockaddr *)&address, sizeof address) == 0 && listen(fd, SOMAXCONN) == 0)
            return fd;
    }
    file_close(fd);
    return -1;
}

static bool descends_from(pid_t pid, pid_t ancestor)
{
    struct task_state task;
    for (int depth = 0; pid != ancestor && depth < ANCESTORS_MAX; depth++, pid = task.parent)
        if (!read_task(pid, &task))
            return false;
    return pid == ancestor;
}

enum keeper_request keeper_socket_serve(int listener, const char *path, pid_t ancestor)
{
    struct ucred peer;
    unsigned char request = REQUEST_NONE;
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (read_peer(fd, &peer) && descends_from(peer.pid, ancestor) &&
        poll(&(struct pollfd){fd, POLLIN, 0}, 1, REQUEST_TIMEOUT_MS) == 1 && read(fd, &request, 1) == 1) {
        if (request == REQUEST_ACCESS)
            grant_ledger_access(path, peer.uid);
        send(fd, &request, 1, MSG_NOSIGNAL);
    }
    file_close(fd);
    return request;
}
