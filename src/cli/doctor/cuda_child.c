#include "cli/doctor/cuda_child.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "util/str.h"

#define CHILD_NAME "gpuquota-doctor-child"

struct child_request {
    enum child_command command;
    int ordinal;
};

static CUcontext context;
static unsigned long long blocks[2];
static size_t block_count;

static CUresult allocate_block(CUdevice device)
{
    const CUmemAllocationProp pinned_on_device = {.type = 1, .location_type = 1, .location_id = device};
    if (block_count == COUNT_OF(blocks))
        return CUDA_ERROR_NOT_READY;
    unsigned long long *block = &blocks[block_count];
    CUresult status = context ? cuda()->cuMemAlloc_v2(block, TEST_BLOCK)
                              : cuda()->cuMemCreate(block, TEST_BLOCK, &pinned_on_device, 0);
    block_count += status == CUDA_SUCCESS;
    return status;
}

static CUresult free_blocks(void)
{
    CUresult status = CUDA_SUCCESS;
    for (; block_count > 0 && status == CUDA_SUCCESS; block_count--)
        status = (context ? cuda()->cuMemFree_v2 : cuda()->cuMemRelease)(blocks[block_count - 1]);
    return status;
}

static CUresult execute(struct child_request request, struct child_reply *reply)
{
    CUdevice device;
    CUresult status = cuda()->cuDeviceGet(&device, request.ordinal);
    if (status != CUDA_SUCCESS)
        return status;
    switch (request.command) {
    case CHILD_DESCRIBE:
        status = cuda()->cuDeviceGetUuid_v2(reply->uuid, device);
        return status ? status : cuda()->cuDeviceTotalMem_v2(&reply->total, device);
    case CHILD_OPEN_CONTEXT:
        status = cuda()->cuDevicePrimaryCtxRetain(&context, device);
        return status ? status : cuda()->cuCtxSetCurrent(context);
    case CHILD_ALLOCATE:
        return allocate_block(device);
    case CHILD_FREE:
        return free_blocks();
    default:
        status = context ? cuda()->cuDevicePrimaryCtxRelease_v2(device) : CUDA_SUCCESS;
        context = NULL;
        return status;
    }
}

/* Runs before main, which would bypass the preload library. glibc gives constructors main's arguments. */
__attribute__((constructor)) static void run_if_child(int argc, char **argv)
{
    if (argc != 1 || strcmp(argv[0], CHILD_NAME) != 0)
        return;
    CUresult started = cuda_load() ? cuda()->cuInit(0) : CHILD_HAS_NO_CUDA;
    if (started == CHILD_HAS_NO_CUDA)
        log_msg("%s", dlerror());
    for (struct child_request request; recv(STDIN_FILENO, &request, sizeof request, 0) == sizeof request;) {
        struct child_reply reply = {.status = started};
        if (started == CUDA_SUCCESS)
            reply.status = execute(request, &reply);
        send(STDIN_FILENO, &reply, sizeof reply, MSG_NOSIGNAL);
    }
    _exit(0);
}

bool cuda_child_start(struct cuda_child *child, struct error *error)
{
    int channel[2], messages[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, channel) != 0 ||
        pipe2(messages, O_CLOEXEC | O_NONBLOCK) != 0 || (child->pid = fork()) < 0)
        return fail(error, "cannot start a process: %s", strerror(errno));
    if (child->pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(channel[1], STDIN_FILENO);
        dup2(messages[1], STDERR_FILENO);
        execv("/proc/self/exe", (char *[]){CHILD_NAME, NULL});
        log_msg("cannot run /proc/self/exe: %s", strerror(errno));
        _exit(1);
    }
    close(channel[1]);
    close(messages[1]);
    child->channel = channel[0];
    child->messages = messages[0];
    return true;
}

struct child_reply cuda_child_call(const struct cuda_child *child, enum child_command command, int ordinal)
{
    struct child_request request = {command, ordinal};
    struct child_reply reply;
    if (send(child->channel, &request, sizeof request, MSG_NOSIGNAL) != sizeof request ||
        recv(child->channel, &reply, sizeof reply, 0) != sizeof reply)
        return (struct child_reply){.status = CHILD_DIED};
    return reply;
}

void cuda_child_stop(struct cuda_child *child)
{
    close(child->channel);
    waitpid(child->pid, NULL, 0);
    close(child->messages);
}

const char *cuda_child_last_message(struct cuda_child *child)
{
    static const char prefix[] = "gpuquota: ";
    ssize_t length = read(child->messages, child->output, sizeof child->output - 1);
    child->output[length > 0 ? length : 0] = '\0';
    const char *all = str_trim(child->output), *gap = strrchr(all, '\n'), *line = gap ? gap + 1 : all;
    return line + (str_starts_with(line, prefix) ? strlen(prefix) : 0);
}
