/* What can be found out about a suspend before the process is disturbed. */
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "lib/suspend/private.h"
#include "util/file.h"
#include "util/host_limits.h"
#include "util/math.h"

#define HOST_MARGIN (64 * MIB)

bool blame_process(struct error *reason, const char *format, ...)
{
    char command[64], text[sizeof reason->text];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    process_command(0, command, sizeof command);
    fail(reason, "process %d (%s%s) %s", getpid(), command, CUT_MARK(command), text);
    return true;
}

/* NCCL's other transports share GPU memory, or use sockets, which survive. */
static bool is_transport(char *line, void *context)
{
    const char **obstacle = context;
    *obstacle = strstr(line, " /dev/shm/nccl-")     ? "uses NCCL with other processes"
                : strstr(line, " /dev/infiniband/") ? "uses RDMA, as NCCL does between machines"
                                                    : NULL;
    return *obstacle;
}

static bool driver_can_checkpoint(void)
{
    int version;
    return cuda_symbol("cuCheckpointProcessCheckpoint") &&
           cuda()->cuDriverGetVersion(&version) == CUDA_SUCCESS && version >= OLDEST_CHECKPOINT_CUDA;
}

static bool find_process_obstacle(struct error *reason)
{
    const char *obstacle = memory_swap_obstacle();
    if (!obstacle)
        file_find_line("/proc/self/maps", is_transport, &obstacle);
    if (!obstacle && !stubs_are_complete())
        obstacle = "has CUDA calls that gpuquota cannot intercept";
    if (!obstacle && !driver_can_checkpoint())
        obstacle = "uses a driver that cannot checkpoint it; that takes 570 or later, and 595 on Arm";
    if (!obstacle && !descriptors_keep(0))
        obstacle = "has too few descriptors left; see `ulimit -n`";
    descriptors_release();
    return obstacle && blame_process(reason, "%s", obstacle);
}

/* A wake reserves its room, so there is no suspend where that cannot be done. */
static bool find_reservation_obstacle(struct member *member, struct error *reason)
{
    for (size_t i = 0; i < member->gpu_count; i++)
        if (!reserve_join_level(member->hierarchy, 0, &member->gpus[i].gpu->id, reason))
            return blame_process(reason, "could not reserve the room to wake: %s", reason->text);
    return false;
}

/* Without the memory, the kernel would kill the job or a neighbour while the copy is being made. */
static bool find_host_obstacle(const struct member *member, struct error *reason)
{
    const struct offer *offer = &member->offer.contents;
    uint64_t needed = offer->host_bytes + offer->host_bytes / 64 + HOST_MARGIN, own = 0;
    uint64_t in_cgroup = cgroup_memory_available();
    uint64_t in_machine =
        saturating_sub(machine_memory_available(), offers_total(offer, NULL, runtime_node_dir()).host_bytes);
    if (needed > min_u64(in_cgroup, in_machine))
        return !fail(reason, "it needs %s of host memory, and %s has %s available", size_text(needed).text,
                     in_cgroup < in_machine ? "its cgroup" : "the machine",
                     size_text(min_u64(in_cgroup, in_machine)).text);
    for (size_t i = 0; i < member->gpu_count; i++)
        own += member->gpus[i].bytes;
    void *trial = mmap(NULL, own + HOST_MARGIN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (trial == MAP_FAILED)
        return blame_process(reason, "cannot map %s of host memory; see `ulimit -v` and vm.overcommit_memory",
                             size_text(own).text);
    munmap(trial, own + HOST_MARGIN);
    return false;
}

bool find_obstacle(struct member *member, const struct suspend_cause *cause, struct error *reason)
{
    idle_fill_offer(member, cause->ledger);
    offer_publish(&member->offer, runtime_node_dir());
    return (cause->ledger && find_non_member(cause->ledger, reason)) || find_process_obstacle(reason) ||
           find_reservation_obstacle(member, reason) || find_host_obstacle(member, reason);
}
