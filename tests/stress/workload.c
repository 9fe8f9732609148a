/* The workload: sends random raw requests to the simulated driver. */
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/rm.h"
#include "util.h"

enum {
    SLOTS = 8, /* handles on each GPU; few, so that they are reused all the time */
    FIRST_DEVICE = 0x100,
    FIRST_SUBDEVICE = 0x200,
    FIRST_MEMORY = 0x1000,
    LITTLE_MEMORY = 0x2000,
    EXPORT_TYPE = 1,
};

#define AS_NAME(name) #name,
const char *const op_names[OP_COUNT] = {OPERATIONS(AS_NAME)};

static struct tenant {
    struct shared_state *shared_state;
    struct session session;
    struct attachment gpus[STRESS_GPUS];
    pthread_rwlock_t lock; /* as in CUDA, a reset runs alone, and one thread at a time uses a handle */
    atomic_bool is_claimed[STRESS_GPUS][SLOTS];
} tenant;

struct place {
    uint32_t gpu, device, handle;
    uint64_t *rng;
};

static void require(uint32_t status, const char *what)
{
    if (status != NV_OK)
        die("%s failed with status %#x", what, status);
}

static void make_device(uint32_t gpu)
{
    const struct session *session = &tenant.session;
    struct attachment *attachment = &tenant.gpus[gpu];
    require(rm_alloc(session, session->client, attachment->device, CLASS_DEVICE,
                     &(struct device_params){.instance = attachment->instance}),
            "making a device");
    require(rm_alloc(session, attachment->device, attachment->subdevice, CLASS_SUBDEVICE, &(uint32_t){0}),
            "making a subdevice");
}

static void make_client(void)
{
    require(rm_open(&tenant.session, false), "opening the driver");
    for (uint32_t gpu = 0; gpu < STRESS_GPUS; gpu++)
        make_device(gpu);
}

void workload_start(struct shared_state *shared_state)
{
    const struct hardware *hardware = gpusim_hardware();
    tenant = (struct tenant){.shared_state = shared_state,
                             .lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP};
    for (uint32_t gpu = 0; gpu < STRESS_GPUS; gpu++)
        tenant.gpus[gpu] = (struct attachment){.instance = hardware->cards[gpu].instance,
                                               .fd = gpusim_open((int)gpu, O_RDWR | O_CLOEXEC),
                                               .device = FIRST_DEVICE + gpu,
                                               .subdevice = FIRST_SUBDEVICE + gpu};
    make_client();
}

static bool take(uint32_t parent, uint32_t handle, uint64_t size)
{
    struct memory_params params = {.owner = tenant.session.client, .size = size};
    return rm_alloc(&tenant.session, parent, handle, CLASS_VIDEO_MEMORY, &params) == NV_OK;
}

bool workload_allocate_once(uint32_t gpu, uint64_t bytes)
{
    return take(FIRST_DEVICE + gpu, LITTLE_MEMORY + gpu, bytes);
}

uint64_t workload_query_used(uint32_t gpu)
{
    uint64_t bytes[3];
    require(rm_fb_info(&tenant.session, FIRST_SUBDEVICE + gpu,
                       (uint32_t[]){FB_HEAP_SIZE, FB_HEAP_FREE, FB_VGPU_TAX}, bytes),
            "a memory query");
    if (bytes[0] != expected_limit() || bytes[1] > bytes[0])
        die("a query shows %ju bytes free of %ju", (uintmax_t)bytes[1], (uintmax_t)bytes[0]);
    return bytes[0] - bytes[1];
}

/* Odd sizes, which the driver rounds up. It fails if the handle is taken. */
static bool op_allocate(struct place at)
{
    return take(random_below(at.rng, 2) ? at.device : FIRST_SUBDEVICE + at.gpu, at.handle,
                1 + random_below(at.rng, 8 * MIB));
}

/* A double free, half of the time. */
static bool op_free(struct place at)
{
    return rm_free(&tenant.session, at.handle) == NV_OK;
}

struct letter {
    uint32_t gpu;
    struct iovec text;
    struct msghdr message;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
};

static struct cmsghdr *fold(struct letter *letter)
{
    letter->text = (struct iovec){&letter->gpu, sizeof letter->gpu};
    letter->message = (struct msghdr){.msg_iov = &letter->text,
                                      .msg_iovlen = 1,
                                      .msg_control = letter->control,
                                      .msg_controllen = sizeof letter->control};
    return CMSG_FIRSTHDR(&letter->message);
}

static bool op_export(struct place at)
{
    struct export_object params = {
        EXPORT_TYPE, at.device, at.device, at.handle, gpusim_open(NODE_CONTROL, O_RDWR | O_CLOEXEC), 0};
    bool exported = rm_control(&tenant.session, tenant.session.client, CONTROL_EXPORT_OBJECT, &params,
                               sizeof params) == NV_OK;
    struct letter letter = {.gpu = at.gpu};
    struct cmsghdr *header = fold(&letter);
    *header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &params.fd, sizeof params.fd);
    if (exported)
        sendmsg(tenant.shared_state->socket_pair[0], &letter.message, MSG_DONTWAIT);
    close(params.fd);
    return exported;
}

static int receive(const struct shared_state *shared_state, uint32_t *gpu)
{
    struct letter letter = {0};
    struct cmsghdr *header = fold(&letter);
    int fd = -1;
    if (recvmsg(shared_state->socket_pair[1], &letter.message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) > 0)
        memcpy(&fd, CMSG_DATA(header), sizeof fd);
    *gpu = letter.gpu;
    return fd;
}

static uint32_t handle_of(uint32_t gpu, uint32_t slot)
{
    return FIRST_MEMORY + gpu * SLOTS + slot;
}

static bool op_import(struct place at)
{
    uint32_t gpu, slot = random_below(at.rng, SLOTS);
    int fd = receive(tenant.shared_state, &gpu);
    if (fd < 0)
        return false;
    struct import_object params = {fd, EXPORT_TYPE, FIRST_DEVICE + gpu, FIRST_DEVICE + gpu,
                                   handle_of(gpu, slot)};
    bool imported = false;
    if (!atomic_exchange(&tenant.is_claimed[gpu][slot], true)) {
        imported = rm_control(&tenant.session, tenant.session.client, CONTROL_IMPORT_OBJECT, &params,
                              sizeof params) == NV_OK;
        tenant.is_claimed[gpu][slot] = false;
    }
    close(fd);
    return imported;
}

static bool op_offer(struct place at)
{
    const struct session *session = &tenant.session;
    struct rm_share request = {session->client, at.handle, session->client, 1, SHARE_WITH_ALL, 0, 0};
    uint32_t offer = random_below(at.rng, OFFERS);
    if (rm_escape(session->fd, ESCAPE_SHARE, &request, sizeof request, &request.status) != NV_OK)
        return false;
    tenant.shared_state->offers[at.gpu][offer] =
        (uint64_t)session->client << 32 | (uint32_t)getpid() << 16 | at.handle;
    return true;
}

/* The offer may be stale: its memory freed, or its owner dead. As in CUDA, a process takes none of
 * its own. */
static bool op_duplicate(struct place at)
{
    const struct session *session = &tenant.session;
    uint64_t offer = tenant.shared_state->offers[at.gpu][random_below(at.rng, OFFERS)];
    struct rm_dup request = {session->client, at.device, at.handle, offer >> 32, (uint16_t)offer, 0, 0};
    return (uint16_t)(offer >> 16) != (uint16_t)getpid() &&
           rm_escape(session->fd, ESCAPE_DUP, &request, sizeof request, &request.status) == NV_OK;
}

static bool op_query(struct place at)
{
    struct pid_list list = {.id = CLASS_SUBDEVICE};
    workload_query_used(at.gpu);
    workload_query_used(at.gpu); /* may be answered from the first */
    return random_below(at.rng, 8) ||
           rm_control(&tenant.session, FIRST_SUBDEVICE + at.gpu, CONTROL_PIDS, &list, sizeof list) == NV_OK;
}

static bool op_mistake(struct place at)
{
    static const uint64_t sizes[] = {0, 64 * GIB, UINT64_MAX, UINT64_MAX - MIB};
    uint32_t kind = random_below(at.rng, COUNT_OF(sizes) + 3);
    if (kind == COUNT_OF(sizes)) {
        gpusim_fail_next(1);
        return true;
    }
    bool taken = kind < COUNT_OF(sizes) ? take(at.device, at.handle, sizes[kind])
                 : kind % 2
                     ? take(0xBAD, at.handle, MIB)
                     : rm_alloc(&tenant.session, at.device, at.handle, CLASS_VIDEO_MEMORY, NULL) == NV_OK;
    if (taken)
        die("a wrong request of kind %u succeeded", kind);
    return true;
}

/* Frees much at once: a device, the client, or the control file. */
static bool op_reset(struct place at)
{
    uint32_t kind = random_below(at.rng, 4);
    if (kind < 2) {
        require(rm_free(&tenant.session, at.device), "freeing a device");
        make_device(at.gpu);
        return true;
    }
    if (kind == 2)
        rm_close(&tenant.session);
    else
        close(tenant.session.fd);
    make_client();
    return true;
}

enum operation workload_choose(uint64_t *rng)
{
    static const uint32_t weights[OP_COUNT] = {
        [OP_allocate] = 64,  [OP_free] = 48,  [OP_export] = 16,  [OP_import] = 16, [OP_offer] = 14,
        [OP_duplicate] = 21, [OP_query] = 10, [OP_mistake] = 10, [OP_reset] = 1};
    enum operation op = 0;
    for (uint32_t left = random_below(rng, 200); left >= weights[op]; op++)
        left -= weights[op];
    return op;
}

void workload_run(enum operation op, uint64_t *rng)
{
#define AS_FUNCTION(name) op_##name,
    static bool (*const acts[OP_COUNT])(struct place) = {OPERATIONS(AS_FUNCTION)};
    uint32_t first = op == OP_offer || op == OP_duplicate ? FIRST_DUP_GPU : 0;
    uint32_t gpu = first + random_below(rng, STRESS_GPUS - first), slot = random_below(rng, SLOTS);
    uint64_t own_rng = rng_seed(*rng, op); /* so that how an operation goes does not change the next choice */
    (op == OP_reset ? pthread_rwlock_wrlock : pthread_rwlock_rdlock)(&tenant.lock);
    while (atomic_exchange(&tenant.is_claimed[gpu][slot], true))
        slot = (slot + 1) % SLOTS;
    bool succeeded = acts[op]((struct place){gpu, FIRST_DEVICE + gpu, handle_of(gpu, slot), &own_rng});
    tenant.is_claimed[gpu][slot] = false;
    pthread_rwlock_unlock(&tenant.lock);
    tenant.shared_state->done[op]++;
    tenant.shared_state->succeeded[op] += succeeded;
}

void shared_state_open(struct shared_state *shared_state)
{
    if (!gpusim_hardware() || gpusim_hardware()->gpu_count != STRESS_GPUS)
        die("this needs a simulated machine with %d GPUs", STRESS_GPUS);
    if (socketpair(AF_UNIX, SOCK_DGRAM, 0, shared_state->socket_pair) != 0)
        die("no socket");
}

void shared_state_drain(const struct shared_state *shared_state)
{
    uint32_t gpu;
    for (int fd; (fd = receive(shared_state, &gpu)) >= 0;)
        close(fd);
}

uint64_t driver_used(uint32_t gpu)
{
    return gpusim_usage(gpu).used;
}

uint64_t driver_peak(uint32_t gpu)
{
    return gpusim_usage(gpu).peak;
}
