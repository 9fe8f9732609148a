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

#define PROBE_NAME "gpuquota-doctor-probe"

enum {
    CUDA_ERROR_NOT_FOUND = 500
};

struct probe_request {
    enum probe_order order;
    int ordinal;
};

/* CUmemAllocationProp */
struct block_properties {
    int type, handle_types, location_type, location;
    uint64_t unused[2];
};

static void *libcuda;
static CUcontext context;
static unsigned long long blocks[2];
static size_t block_count;

#define CUDA(name, types, ...) /* NOLINTNEXTLINE(bugprone-macro-parentheses) */ \
    (dlsym(libcuda, name) ? ((CUresult(*) types)dlsym(libcuda, name))(__VA_ARGS__) : CUDA_ERROR_NOT_FOUND)

static CUresult take_block(CUdevice device)
{
    const struct block_properties pinned_on_device = {.type = 1, .location_type = 1, .location = device};
    if (block_count == COUNT_OF(blocks))
        return CUDA_ERROR_NOT_READY;
    unsigned long long *block = &blocks[block_count];
    CUresult status =
        context ? CUDA("cuMemAlloc_v2", (CUdeviceptr *, size_t), block, PROBE_BLOCK)
                : CUDA("cuMemCreate", (unsigned long long *, size_t, const void *, unsigned long long), block,
                       PROBE_BLOCK, &pinned_on_device, 0);
    block_count += status == CUDA_SUCCESS;
    return status;
}

static CUresult release_blocks(void)
{
    CUresult status = CUDA_SUCCESS;
    const char *function = context ? "cuMemFree_v2" : "cuMemRelease";
    for (; block_count > 0 && status == CUDA_SUCCESS; block_count--)
        status = CUDA(function, (unsigned long long), blocks[block_count - 1]);
    return status;
}

static CUresult carry_out(struct probe_request request, struct probe_answer *answer)
{
    CUdevice device;
    CUresult status = CUDA("cuDeviceGet", (CUdevice *, int), &device, request.ordinal);
    if (status != CUDA_SUCCESS)
        return status;
    switch (request.order) {
    case PROBE_DESCRIBE:
        status = CUDA("cuDeviceGetUuid_v2", (uint8_t *, CUdevice), answer->uuid, device);
        return status ? status : CUDA("cuDeviceTotalMem_v2", (size_t *, CUdevice), &answer->total, device);
    case PROBE_OPEN_CONTEXT:
        status = CUDA("cuDevicePrimaryCtxRetain", (CUcontext *, CUdevice), &context, device);
        return status ? status : CUDA("cuCtxSetCurrent", (CUcontext), context);
    case PROBE_TAKE:
        return take_block(device);
    case PROBE_RELEASE:
        return release_blocks();
    default:
        status = context ? CUDA("cuDevicePrimaryCtxRelease_v2", (CUdevice), device) : CUDA_SUCCESS;
        context = NULL;
        return status;
    }
}

/* Before main, which would tell the library to stand down. glibc gives constructors main's arguments. */
__attribute__((constructor)) static void serve_if_probe(int argc, char **argv)
{
    if (argc != 1 || strcmp(argv[0], PROBE_NAME) != 0)
        return;
    if (!(libcuda = dlopen(CUDA_LIBRARY, RTLD_LAZY)))
        log_msg("%s", dlerror());
    CUresult started = libcuda ? CUDA("cuInit", (unsigned), 0) : PROBE_HAS_NO_CUDA;
    for (struct probe_request request; recv(STDIN_FILENO, &request, sizeof request, 0) == sizeof request;) {
        struct probe_answer answer = {.status = started};
        if (started == CUDA_SUCCESS)
            answer.status = carry_out(request, &answer);
        send(STDIN_FILENO, &answer, sizeof answer, MSG_NOSIGNAL);
    }
    _exit(0);
}

bool probe_start(struct probe *probe, struct error *error)
{
    int channel[2], messages[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, channel) != 0 ||
        pipe2(messages, O_CLOEXEC | O_NONBLOCK) != 0 || (probe->pid = fork()) < 0)
        return fail(error, "cannot start a process: %s", strerror(errno));
    if (probe->pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(channel[1], STDIN_FILENO);
        dup2(messages[1], STDERR_FILENO);
        execv("/proc/self/exe", (char *[]){PROBE_NAME, NULL});
        log_msg("cannot run /proc/self/exe: %s", strerror(errno));
        _exit(1);
    }
    close(channel[1]);
    close(messages[1]);
    probe->channel = channel[0];
    probe->messages = messages[0];
    return true;
}

struct probe_answer probe_ask(const struct probe *probe, enum probe_order order, int ordinal)
{
    struct probe_request request = {order, ordinal};
    struct probe_answer answer;
    if (send(probe->channel, &request, sizeof request, MSG_NOSIGNAL) != sizeof request ||
        recv(probe->channel, &answer, sizeof answer, 0) != sizeof answer)
        return (struct probe_answer){.status = PROBE_IS_GONE};
    return answer;
}

void probe_stop(struct probe *probe)
{
    close(probe->channel);
    waitpid(probe->pid, NULL, 0);
    close(probe->messages);
}

struct error probe_last_words(const struct probe *probe)
{
    static const char prefix[] = "gpuquota: ";
    char text[8192] = "";
    struct error words = {""};
    if (read(probe->messages, text, sizeof text - 1) <= 0)
        return words;
    const char *all = str_trim(text), *gap = strrchr(all, '\n'), *line = gap ? gap + 1 : all;
    str_copy(words.text, sizeof words.text, line + (str_starts_with(line, prefix) ? strlen(prefix) : 0));
    return words;
}
