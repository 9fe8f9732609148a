/* A request is decoded, "answered" by a fake driver, and its answer rewritten. No real descriptor
 * is ever used. Every block is on the heap at exactly the size that the request states, so that ASan sees any
 * step outside. The input: a release, an escape, a size, flags, the body, and then the parameters. */
#include <sys/ioctl.h>

#include "nvidia/rm_abi.h"
#include "nvidia/rm_ioctl.h"
#include "nvidia/rm_rewrite.h"
#include "target.h"
#include "util/hash.h"
#include "util/math.h"
#include "util/str.h"

enum {
    IS_WRAPPED = 1,
    HAS_NO_BODY = 2,
    HAS_NO_PARAMS = 4,
    DRIVER_FAILS = 8,
};

static unsigned release, flags;

unsigned __wrap_driver_release(int fd);
unsigned __wrap_driver_release(int fd)
{
    (void)fd;
    return release;
}

/* What the input left in the blocks is the answer. */
static int fake_ioctl(int fd, unsigned long number, ...)
{
    (void)number;
    EXPECT(fd == -1);
    return flags & DRIVER_FAILS ? -1 : 0;
}

struct blocks {
    unsigned char *body, *params, *list;
    size_t params_size;
};

static unsigned char *take_block(struct input *input, size_t size)
{
    unsigned char *block = malloc(size); // NOLINT(clang-analyzer-optin.portability.UnixAPI): 0 is a size too
    EXPECT(block);
    take_bytes(input, block, size);
    return block;
}

/* The driver goes by the class, whatever size the request states. */
static size_t size_for_class(uint32_t class_id)
{
    return class_id == 0x40 || class_id == 0x3E ? 120 : class_id == 0x80 ? 56 : class_id == 0xC637 ? 16 : 0;
}

static void add_params(struct blocks *blocks, struct input *input, uint32_t escape, uint32_t size)
{
    bool is_control = escape == NV_ESC_RM_CONTROL && size >= NVOS54_SIZEOF;
    if (!is_control && (escape != NV_ESC_RM_ALLOC || size < NVOS21_pAllocParms + 8))
        return;
    if (is_control)
        put_u16(blocks->body, NVOS54_paramsSize + 2, 0);
    blocks->params_size = is_control ? get_u32(blocks->body, NVOS54_paramsSize)
                                     : size_for_class(get_u32(blocks->body, NVOS21_hClass));
    blocks->params = flags & HAS_NO_PARAMS ? NULL : take_block(input, blocks->params_size);
    put_u64(blocks->body, NVOS21_pAllocParms, (uintptr_t)blocks->params);
    if (is_control && blocks->params && blocks->params_size == 16 &&
        get_u32(blocks->body, NVOS54_cmd) == NV2080_CTRL_CMD_FB_GET_INFO) {
        put_u32(blocks->params, 0, blocks->params[0]);
        blocks->list = get_u64(blocks->params, 8) ? take_block(input, blocks->params[0] * 8) : NULL;
        put_u64(blocks->params, 8, (uintptr_t)blocks->list);
    }
}

/* Returns a hash of the parameters afterwards. */
static uint64_t rewrite(const struct request *request, const struct blocks *blocks)
{
    static const struct listed_process processes[] = {
        {1, true, false, GIB}, {2, false, true, MIB}, {300, true, true, 0}};
    if (request->kind == REQUEST_MEMORY_INFO)
        rm_rewrite_memory(request, 4 * GIB, GIB, MIB);
    else
        rm_rewrite_processes(request, processes, COUNT_OF(processes));
    return blocks->params ? hash_bytes(blocks->params, blocks->params_size) : 0;
}

static void follow_up(struct request *request, const struct blocks *blocks)
{
    enum request_kind kind = request->kind;
    bool allocates = kind == REQUEST_ALLOCATE || kind == REQUEST_ALLOCATE_SYSTEM;
    bool has_handles = kind == REQUEST_CREATE || allocates || kind == REQUEST_DUPLICATE ||
                       kind == REQUEST_EXPORT || kind == REQUEST_IMPORT;
    volatile uint32_t handle = 0;
    for (uint32_t i = 0; has_handles && i < request->handle_count; i++)
        handle = handle + request_handle(request, i);
    if (allocates) {
        EXPECT(request->bytes % 4096 == 0);
        EXPECT(!blocks->params || request->bytes >= min_u64(request_allocated(request), INT64_MAX));
    }
    if (kind >= REQUEST_MEMORY_INFO && kind <= REQUEST_PROCESS_SAMPLES) {
        uint64_t once = rewrite(request, blocks);
        EXPECT(rewrite(request, blocks) == once);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t length)
{
    struct input input = {data, length};
    next_ioctl = fake_ioctl;
    release = take_number(&input, 1);
    release += release ? 500 : 0;
    uint32_t escape = take_number(&input, 1), size = take_number(&input, 1);
    flags = take_number(&input, 1);
    if (escape == NV_ESC_IOCTL_XFER_CMD)
        flags |= IS_WRAPPED;
    struct blocks blocks = {.body = flags & HAS_NO_BODY ? NULL : take_block(&input, size)};
    if (blocks.body)
        add_params(&blocks, &input, escape, size);

    uint64_t wrapper[] = {(uint64_t)size << 32 | escape, (uintptr_t)blocks.body};
    void *argument = flags & IS_WRAPPED ? (void *)wrapper : blocks.body;
    unsigned long number =
        _IOC(_IOC_READ | _IOC_WRITE, DRIVER_IOCTL_TYPE, flags & IS_WRAPPED ? NV_ESC_IOCTL_XFER_CMD : escape,
             flags & IS_WRAPPED ? sizeof wrapper : size);
    struct request request, quick;
    request_decode(&request, -1, number, argument);
    EXPECT(blocks.body || request.kind == REQUEST_OTHER);
    EXPECT(!request_decode_plain_query(&quick, -1, number, argument) ||
           (request.kind == REQUEST_MEMORY_INFO && quick.client == request.client &&
            quick.object == request.object));
    if (request_forward(&request) == REQUEST_DONE)
        follow_up(&request, &blocks);
    if (request.kind == REQUEST_ALLOCATE || request.kind == REQUEST_ALLOCATE_SYSTEM || request.may_allocate) {
        request_refuse(&request);
        EXPECT(!request_succeeded(&request));
    }
    free(blocks.body);
    free(blocks.params);
    free(blocks.list);
    return 0;
}
