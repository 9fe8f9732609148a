/* How the processes of a quota come to share one reservation. The first binds an abstract socket that is
 * named after the ledger and the GPU. Later ones send it the ledger's ID, and whichever process reads that
 * answers with the descriptors, the socket's among them. The kernel frees the name, the memory and the file's
 * lock together, with the last process. */
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "quota/node_dir.h"
#include "quota/reservation_private.h"
#include "util/clock.h"
#include "util/file.h"
#include "util/filelock.h"
#include "util/hash.h"

#define JOIN_WAIT_MAX SECOND

enum {
    SHARED_FDS = 4,
    ASK_AGAIN_MS = 50, /* the process that read the request may have been killed */
    ANSWERS_MAX = 64   /* in one call */
};

struct fd_message {
    struct msghdr header;
    struct iovec data;
    char byte;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(SHARED_FDS * sizeof(int))];
};

static void init_message(struct fd_message *message)
{
    *message = (struct fd_message){.data = {&message->byte, 1}};
    message->header = (struct msghdr){.msg_iov = &message->data,
                                      .msg_iovlen = 1,
                                      .msg_control = message->control,
                                      .msg_controllen = sizeof message->control};
}

/* Never 0, 1 or 2, like every descriptor of ours. */
static int above_stderr(int fd)
{
    if (fd < 0 || fd > STDERR_FILENO)
        return fd;
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    file_close(fd);
    return moved;
}

static int new_socket(void)
{
    return above_stderr(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

static socklen_t make_address(const struct reservation *reservation, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    str_format(address->sun_path + 1, sizeof address->sun_path - 1, "gpuquota-%016" PRIx64 "%s",
               held_quota_key(reservation->levels), held_file_suffix(&reservation->gpu).text);
    return offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address->sun_path + 1);
}

static bool map_file(struct reservation *reservation)
{
    void *mapping =
        mmap(NULL, sizeof *reservation->file, PROT_READ | PROT_WRITE, MAP_SHARED, reservation->file_fd, 0);
    reservation->file = mapping == MAP_FAILED ? NULL : mapping;
    return reservation->file != NULL;
}

/* Without the node directory the memory is still held; only the neighbours cannot know of it. */
static int create_unlisted_file(const struct reservation *reservation, const struct held_file *contents)
{
    char path[LEDGER_PATH + 32];
    str_format(path, sizeof path, "%s.%016" PRIx64 TMP_SUFFIX, reservation->levels->path, contents->id);
    int fd = file_open(path, O_RDWR | O_CREAT | O_EXCL, 0600);
    if (fd < 0)
        return -1;
    unlink(path);
    if (file_allocate(fd, 0, sizeof *contents) &&
        pwrite(fd, contents, sizeof *contents, 0) == sizeof *contents)
        return fd;
    file_close(fd);
    return -1;
}

static bool create(struct reservation *reservation, struct error *error)
{
    struct neighbours neighbours = neighbours_read(reservation->node_dir, &reservation->gpu, NULL);
    bool exists = neighbours_include(&neighbours, reservation->levels);
    neighbours_free(&neighbours);
    if (exists) {
        errno = EAGAIN;
        return fail(error, "the quota's reservation on %s is held in another network namespace",
                    gpu_label(&reservation->gpu).text);
    }
    if (!rm_device_open(&reservation->device, &reservation->gpu, error))
        return false;
    struct held_file *contents = calloc(1, sizeof *contents);
    if (!contents)
        return fail(error, "no memory for a reservation");
    contents->magic = HELD_MAGIC;
    contents->id = random_u64();
    contents->client = reservation->device.rm.client;
    for (int level = 0; level < reservation->depth; level++)
        contents->quotas[level] = held_quota_key(&reservation->levels[level]);
    reservation->file_fd =
        node_file_create(reservation->node_dir, contents->id, held_file_suffix(&reservation->gpu).text,
                         contents, sizeof *contents, error);
    if (reservation->file_fd < 0)
        reservation->file_fd = create_unlisted_file(reservation, contents);
    free(contents);
    return reservation->file_fd >= 0 &&
           (map_file(reservation) || fail(error, "cannot map a reservation: %s", errno_text(errno)));
}

static void close_descriptors(struct reservation *reservation)
{
    int *fds[] = {&reservation->device.rm.fd, &reservation->device.node_fd, &reservation->file_fd,
                  &reservation->socket_fd};
    for (size_t i = 0; i < COUNT_OF(fds); i++) {
        file_close(*fds[i]);
        *fds[i] = -1;
    }
}

/* Anyone can bind an abstract name, and a mapping of a stranger's file could be cut short. */
static bool is_trusted(const struct reservation *reservation)
{
    struct stat file, ledger;
    return fstat(reservation->file_fd, &file) == 0 && (size_t)file.st_size >= sizeof *reservation->file &&
           (file.st_uid == geteuid() || file.st_uid == 0 ||
            (stat(reservation->levels->path, &ledger) == 0 &&
             (file.st_uid == ledger.st_uid || ledger.st_mode & (S_IWGRP | S_IWOTH))));
}

static bool receive_descriptors(struct reservation *reservation, int fd)
{
    struct fd_message message;
    int fds[SHARED_FDS] = {-1, -1, -1, -1};
    init_message(&message);
    const struct cmsghdr *rights =
        recvmsg(fd, &message.header, MSG_CMSG_CLOEXEC) == 1 ? CMSG_FIRSTHDR(&message.header) : NULL;
    if (!rights || rights->cmsg_type != SCM_RIGHTS)
        return false;
    memcpy(fds, CMSG_DATA(rights), rights->cmsg_len - CMSG_LEN(0));
    reservation->device.rm.fd = above_stderr(fds[0]);
    reservation->device.node_fd = above_stderr(fds[1]);
    reservation->file_fd = above_stderr(fds[2]);
    reservation->socket_fd = above_stderr(fds[3]);
    if (reservation->socket_fd >= 0 && is_trusted(reservation) && map_file(reservation)) {
        reservation->device.rm.client = reservation->file->client;
        return true;
    }
    close_descriptors(reservation);
    return false;
}

static bool ask_to_join(struct reservation *reservation, int fd, const struct sockaddr_un *address,
                        socklen_t size)
{
    uint64_t id = ledger_id(reservation->levels);
    /* Binding no name gives the socket one, for the answer. */
    return bind(fd, (const struct sockaddr *)address, sizeof address->sun_family) == 0 &&
           connect(fd, (const struct sockaddr *)address, size) == 0 &&
           (send(fd, &id, sizeof id, MSG_NOSIGNAL) == sizeof id || errno == EAGAIN) &&
           poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, ASK_AGAIN_MS) == 1 &&
           receive_descriptors(reservation, fd);
}

static bool join_or_create(struct reservation *reservation, struct error *error)
{
    struct sockaddr_un address;
    socklen_t size = make_address(reservation, &address);
    for (int64_t deadline = clock_ns(CLOCK_MONOTONIC) + JOIN_WAIT_MAX;
         clock_ns(CLOCK_MONOTONIC) < deadline;) {
        int fd = new_socket();
        if (fd >= 0 && bind(fd, (const struct sockaddr *)&address, size) == 0) {
            reservation->socket_fd = fd;
            return create(reservation, error);
        }
        bool is_taken = fd >= 0 && errno == EADDRINUSE,
             has_joined = is_taken && ask_to_join(reservation, fd, &address, size);
        file_close(fd);
        if (!is_taken)
            return fail(error, "cannot make the socket of a reservation: %s", errno_text(errno));
        if (has_joined)
            return true;
        sleep_ns(MILLISECOND);
    }
    errno = EAGAIN;
    return fail(error,
                "the processes that hold the quota's reservation on %s do not answer; are they stopped?",
                gpu_label(&reservation->gpu).text);
}

struct reservation *reservation_open(struct ledger *levels, int depth, const struct gpu_id *gpu,
                                     const char *node_dir, struct error *error)
{
    int entry = ledger_add_gpu(levels, gpu);
    struct reservation *reservation = entry >= 0 ? malloc(sizeof *reservation) : NULL;
    if (!reservation) {
        fail(error, "cannot add a reservation to the ledger %s: %s", levels->path, errno_text(errno));
        return NULL;
    }
    *reservation = (struct reservation){.levels = levels,
                                        .depth = depth,
                                        .entry = entry,
                                        .gpu = *gpu,
                                        .device = {.rm.fd = -1, .node_fd = -1},
                                        .file_fd = -1,
                                        .socket_fd = -1};
    str_copy(reservation->node_dir, sizeof reservation->node_dir, node_dir);
    if (!join_or_create(reservation, error)) {
        close_descriptors(reservation);
        free(reservation);
        return NULL;
    }
    reservation->ctl = ctl_file_of(reservation->device.rm.fd);
    reservation->socket_identity = file_identity(reservation->socket_fd);
    return reservation;
}

void reservation_close(struct reservation *reservation)
{
    struct short_text suffix = held_file_suffix(&reservation->gpu);
    uint64_t id = reservation->file->id;
    munmap(reservation->file, sizeof *reservation->file);
    close_descriptors(reservation);
    struct node_file file;
    if (node_file_open(reservation->node_dir, id, suffix.text, &file))
        close(file.fd);
    else
        node_file_remove(reservation->node_dir, id, suffix.text);
    free(reservation);
}

bool reservation_is_intact(const struct reservation *reservation)
{
    return file_identity(reservation->socket_fd) == reservation->socket_identity;
}

/* The mapping alone would keep the file alive. */
void reservation_abandon(struct reservation *reservation)
{
    (void)mmap(reservation->file, sizeof *reservation->file, PROT_READ | PROT_WRITE,
               MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

int reservation_fd(const struct reservation *reservation)
{
    return reservation->socket_fd;
}

void reservation_answer_joiners(struct reservation *reservation)
{
    const int fds[SHARED_FDS] = {reservation->device.rm.fd, reservation->device.node_fd, reservation->file_fd,
                                 reservation->socket_fd};
    for (int answers = 0; answers < ANSWERS_MAX; answers++) {
        struct sockaddr_un sender;
        struct fd_message message;
        uint64_t id = 0;
        init_message(&message);
        message.header.msg_name = &sender;
        message.header.msg_namelen = sizeof sender;
        if (recvfrom(reservation->socket_fd, &id, sizeof id, 0, (struct sockaddr *)&sender,
                     &message.header.msg_namelen) < 0)
            return;
        struct cmsghdr *rights = CMSG_FIRSTHDR(&message.header);
        *rights = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(sizeof fds), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(rights), fds, sizeof fds);
        if (id == ledger_id(reservation->levels))
            sendmsg(reservation->socket_fd, &message.header, MSG_NOSIGNAL);
    }
}
