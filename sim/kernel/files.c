#include "files.h"
#include "machine.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#ifndef F_OFD_GETLK
#define F_OFD_GETLK 36
#define F_OFD_SETLK 37
#endif

enum {
    FEW_FILES = 256,
    REAP_SPACING = 20,
    STALE_NS = 5000000,
    DESCRIPTORS_SEARCHED = 4096
};
/* Offsets start past the end of a node's file, so that no read can move one. */
enum {
    ID_OFFSET = 1 << 24
};

static _Atomic int last_opened[MAX_GPUS];

static bool take_id(int fd, uint32_t file_id)
{
    struct flock lock = {.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = file_id, .l_len = 1};
    return fcntl(fd, F_OFD_SETLK, &lock) == 0 && lseek(fd, (off_t)ID_OFFSET + file_id, SEEK_SET) >= 0;
}

uint32_t file_id_of(int fd)
{
    off_t offset = lseek(fd, 0, SEEK_CUR);
    if (offset > ID_OFFSET)
        return (uint32_t)(offset - ID_OFFSET);
    uint32_t file_id = ++machine->last_file_id;
    return take_id(fd, file_id) ? file_id : 0;
}

uint32_t control_file_id(int fd)
{
    return gpusim_node_of_fd(fd) == NODE_CONTROL ? file_id_of(fd) : 0;
}

void gpusim_opened(int fd, int node)
{
    file_id_of(fd);
    if (node < MAX_GPUS)
        last_opened[node] = fd;
}

int gpusim_open(int node, int flags)
{
    if (node < MAX_GPUS && !gpu_is_visible(node)) {
        errno = ENOENT;
        return -1;
    }
    int fd = open_node(node, flags);
    if (fd >= 0)
        gpusim_opened(fd, node);
    return fd;
}

bool process_has_open(uint32_t gpu)
{
    if (gpusim_node_of_fd(last_opened[gpu]) == (int)gpu)
        return true;
    for (int fd = 0; fd < DESCRIPTORS_SEARCHED; fd++)
        if (gpusim_node_of_fd(fd) == (int)gpu)
            return true;
    return false;
}

uint32_t file_ensure(struct txn *txn, uint32_t file_id, int node)
{
    uint32_t index = object_find(txn, SCOPE_FILES, file_id);
    if (index)
        return index;
    index = object_add(txn, KIND_FILE, 0, SCOPE_FILES, file_id);
    if (index)
        object_at(txn, index)->file.node = node;
    return index;
}

struct link {
    uint32_t file_id, gpu;
};

static uint32_t note_link(struct txn *txn, void *argument)
{
    const struct link *link = argument;
    uint32_t index = file_ensure(txn, link->file_id, NODE_CONTROL);
    if (!index)
        return NV_INSUFFICIENT_RESOURCES;
    object_at(txn, index)->file.linked_gpus |= 1U << link->gpu;
    return NV_OK;
}

/* The linked file takes the control file's id too, and so speaks for it and keeps it alive. */
int file_link(int fd, int node, int control_fd)
{
    uint32_t file_id = control_file_id(control_fd);
    if (!file_id)
        return EINVAL;
    if (node < MAX_GPUS && transact(note_link, &(struct link){file_id, node}) != NV_OK)
        return ENOMEM;
    return take_id(fd, file_id) ? 0 : errno;
}

/* When in doubt (no descriptor left to ask with), a file counts as open. */
static bool is_locked(int probe, uint32_t file_id)
{
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = file_id, .l_len = 1};
    return fcntl(probe, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

static bool is_held_by_a_device(const struct object *file)
{
    bool held = false;
    for (int gpu = 0; gpu < MAX_GPUS && !held; gpu++)
        if (file->file.linked_gpus >> gpu & 1) {
            int probe = open_node(gpu, O_RDONLY | O_CLOEXEC);
            held = is_locked(probe, file->handle);
            close_file(probe);
        }
    return held;
}

void reap_closed_files(void)
{
    uint64_t start = gpusim_now();
    int control = open_node(NODE_CONTROL, O_RDONLY | O_CLOEXEC), uvm = -1;
    struct object file;
    for (uint32_t cursor = 0; next_object(POOL_FILES, &cursor, &file, NULL);) {
        if (file.file.node == NODE_UVM && uvm < 0)
            uvm = open_node(NODE_UVM, O_RDONLY | O_CLOEXEC);
        if (!is_locked(file.file.node == NODE_UVM ? uvm : control, file.handle) &&
            !is_held_by_a_device(&file))
            free_file(file.handle);
    }
    close_file(control);
    if (uvm >= 0)
        close_file(uvm);
    uint64_t end = gpusim_now();
    /* A pass that was stopped half way must not put the next one off for long. */
    machine->last_reap_took = end - start < 10 * STALE_NS ? end - start : 10 * STALE_NS;
    machine->last_reap_ended = end;
}

/* Whoever moves the time on reaps, so that many processes do not all reap at once. */
static bool claim_reap(uint64_t spacing)
{
    uint64_t ended = machine->last_reap_ended, now = gpusim_now();
    return now - ended >= spacing && atomic_compare_exchange_strong(&machine->last_reap_ended, &ended, now);
}

bool reap_if_cheap(void)
{
    struct pool files;
    read_row(TABLE_POOL, POOL_FILES, &files);
    if (files.in_use <= FEW_FILES || claim_reap(REAP_SPACING * machine->last_reap_took + STALE_NS))
        reap_closed_files();
    return files.in_use <= FEW_FILES;
}

void reap_if_stale(void)
{
    if (gpusim_now() - machine->last_reap_ended >= STALE_NS)
        reap_if_cheap();
}
