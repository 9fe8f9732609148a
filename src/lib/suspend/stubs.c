/* The table of libcuda's functions, and the path of a call through the gate. */
#include <errno.h>

#include "lib/suspend/private.h"
#include "lib/suspend/stub_layout.h"
#include "util/futex.h"

enum call_kind {
    CALL_WORK,
    CALL_CLEANUP, /* work, but not worth a wake once the process is exiting */
    CALL_QUERY,   /* a checkpointed libcuda answers it; answers.c does for the next three */
    CALL_MEMORY_INFO,
    CALL_ATTRIBUTE,
    CALL_NAME,
    CALL_LOOKUP,
    CALL_UNGATED,
};

/* The first that matches counts. A name also stands for its later versions. */
static const struct {
    const char *pattern;
    enum call_kind kind;
} kinds[] = {
    {"cuGetProcAddress", CALL_LOOKUP},
    {"cuCheckpointProcess*", CALL_UNGATED},
    {"cuGetError*", CALL_UNGATED},
    {"cuGetExportTable", CALL_UNGATED},
    {"cuDriverGetVersion", CALL_UNGATED},
    {"cuInit", CALL_UNGATED}, /* programs find libcuda by its address; see driver_locks.c */
    {"cuMemGetInfo_v2", CALL_MEMORY_INFO},
    {"cuDeviceGetAttribute", CALL_ATTRIBUTE},
    {"cuDeviceGetName", CALL_NAME},
    {"cuDeviceGet", CALL_QUERY},
    {"cuDeviceGetCount", CALL_QUERY},
    {"cuDeviceGetUuid", CALL_QUERY},
    {"cuDeviceGetPCIBusId", CALL_QUERY},
    {"cuDeviceTotalMem", CALL_QUERY},
    {"cuDeviceComputeCapability", CALL_QUERY},
    {"cuDevicePrimaryCtxGetState", CALL_QUERY},
    {"cuCtxGetApiVersion", CALL_QUERY},
    {"cuCtxGetCurrent", CALL_QUERY},
    {"cuCtxGetDevice", CALL_QUERY},
    {"cuCtxGetId", CALL_QUERY},
    {"cuCtxSetCurrent", CALL_QUERY},
    {"cuCtxPushCurrent", CALL_QUERY},
    {"cuCtxPopCurrent", CALL_QUERY},
    {"cuPointerGetAttribute", CALL_QUERY},
    {"cuThreadExchangeStreamCaptureMode", CALL_QUERY},
    {"*Synchronize", CALL_CLEANUP},
    {"*Destroy", CALL_CLEANUP},
    {"*Unload", CALL_CLEANUP},
    {"*Release", CALL_CLEANUP},
    {"cuMemFree*", CALL_CLEANUP},
    {"cuMemAddressFree", CALL_CLEANUP},
    {"cuMemUnmap", CALL_CLEANUP},
};

/* A hash table by the function's address. A stub has the number of its entry. */
static struct stub {
    void *_Atomic function;
    _Atomic enum call_kind kind;
} stubs[STUB_COUNT];

extern const char cuda_stubs[STUB_COUNT][STUB_SIZE];

static _Atomic uintptr_t range_start, range_end;
static atomic_bool has_overflowed;
atomic_bool stubs_are_installed;
_Atomic unsigned waiting_calls;

/* ---- The table */

void stubs_set_range(uintptr_t start, uintptr_t end)
{
    range_start = start;
    range_end = end;
}

bool stubs_are_complete(void)
{
    return stubs_are_installed && !has_overflowed;
}

/* A pattern has at most one *, at either end. */
static bool matches(const char *pattern, const char *name, size_t length)
{
    size_t fixed = strlen(pattern) - 1;
    if (pattern[0] == '*')
        return length >= fixed && memcmp(name + length - fixed, pattern + 1, fixed) == 0;
    if (pattern[fixed] == '*')
        return strncmp(name, pattern, fixed) == 0;
    return strcmp(name, pattern) == 0 || (length == fixed + 1 && memcmp(name, pattern, length) == 0);
}

static enum call_kind kind_of(const char *name)
{
    size_t length = strcspn(name, "_");
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (matches(kinds[i].pattern, name, length))
            return kinds[i].kind;
    return CALL_WORK;
}

static struct stub *find_or_add(void *function)
{
    if ((uintptr_t)function < range_start || (uintptr_t)function >= range_end)
        return NULL;
    size_t first = (uintptr_t)function * UINT64_C(0x9E3779B97F4A7C15) >> 40;
    for (size_t step = 0; step < STUB_COUNT; step++) {
        struct stub *stub = &stubs[(first + step) % STUB_COUNT];
        void *seen = NULL;
        if (atomic_compare_exchange_strong(&stub->function, &seen, function) || seen == function)
            return stub;
    }
    has_overflowed = true;
    return NULL;
}

void *stub_for(void *function)
{
    const struct stub *stub = find_or_add(function);
    return stub && stub->kind != CALL_UNGATED ? (void *)cuda_stubs[stub - stubs] : NULL;
}

void *stub_add(void *function, const char *name)
{
    struct stub *stub = find_or_add(function);
    if (stub)
        stub->kind = kind_of(name);
    return stub_for(function);
}

/* ---- Calls */

/* No function has more than 16 integer or 3 floating-point arguments, and unused ones do no harm. */
#define PARAMETERS                                                                                    \
    uintptr_t a0, uintptr_t a1, uintptr_t a2, uintptr_t a3, uintptr_t a4, uintptr_t a5, uintptr_t a6, \
        uintptr_t a7, uintptr_t a8, uintptr_t a9, uintptr_t a10, uintptr_t a11, uintptr_t a12,        \
        uintptr_t a13, uintptr_t a14, uintptr_t a15, double f0, double f1, double f2
#define ARGUMENTS a0, a1, a2, a3, a4, a5, a6, a7, a8, a9, a10, a11, a12, a13, a14, a15, f0, f1, f2

typedef uintptr_t any_function(PARAMETERS);
uintptr_t stub_call(PARAMETERS, double number_bits);

static enum answer answer(enum call_kind kind, uintptr_t a0, uintptr_t a1, uintptr_t a2)
{
    switch (kind) {
    case CALL_QUERY:
    case CALL_LOOKUP:
        return ANSWER_ASK_LIBCUDA;
    case CALL_MEMORY_INFO:
        return answer_memory_info((size_t *)a0, (size_t *)a1);
    case CALL_ATTRIBUTE:
        return answer_attribute((int *)a0, (int)a1, (CUdevice)a2);
    case CALL_NAME:
        return answer_name((char *)a0, (int)a1, (CUdevice)a2);
    case CALL_CLEANUP:
        return member_is_ending() ? ANSWER_GIVEN : ANSWER_UNKNOWN;
    default:
        return ANSWER_UNKNOWN;
    }
}

/* Returns with a depth of 1 if the call may go to libcuda, and of 0 if it has succeeded without. A call stays
 * counted as waiting until it is inside, so that the process is not taken for idle in between. */
static bool await_gate(struct gate_thread *thread, const struct stub *stub, uintptr_t a0, uintptr_t a1,
                       uintptr_t a2)
{
    bool is_work = stub->kind <= CALL_CLEANUP, is_waiting = false;
    enum answer result;
    if (gate_state == GATE_UNATTENDED && is_work) {
        gate_set_depth(thread, 0);
        member_start();
    }
    for (;;) {
        enum gate_state state = gate_set_depth(thread, 1);
        result = state <= GATE_OPEN        ? ANSWER_ASK_LIBCUDA
                 : state == GATE_SUSPENDED ? answer(stub->kind, a0, a1, a2)
                                           : ANSWER_UNKNOWN;
        if (result != ANSWER_ASK_LIBCUDA)
            gate_set_depth(thread, 0);
        if (result != ANSWER_UNKNOWN)
            break;
        gate_notice_fork();
        if (!is_waiting && (is_work || state == GATE_SUSPENDED)) {
            is_waiting = true;
            waiting_calls++;
            member_signal();
        }
        futex_wait(&gate_state, state, SECOND);
    }
    thread->work_count += 2 * is_waiting;
    waiting_calls -= is_waiting;
    return result == ANSWER_ASK_LIBCUDA;
}

__attribute__((cold, noinline)) static bool enter_slowly(struct gate_thread *thread, const struct stub *stub,
                                                         uintptr_t a0, uintptr_t a1, uintptr_t a2)
{
    int saved_errno = errno;
    bool is_inside = await_gate(thread, stub, a0, a1, a2);
    errno = saved_errno;
    return is_inside;
}

/* The stack arguments that a function does not have are read all the same, from its caller's frame. */
__attribute__((no_sanitize("address", "undefined"))) uintptr_t stub_call(PARAMETERS, double number_bits)
{
    uint64_t number;
    memcpy(&number, &number_bits, sizeof number);
    const struct stub *stub = &stubs[number];
    struct gate_thread *thread = gate_thread ? gate_thread : gate_add_thread();
    enum call_kind kind = atomic_load_explicit(&stub->kind, memory_order_relaxed);
    uint32_t depth = atomic_load_explicit(&thread->depth, memory_order_relaxed);
    if (gate_set_depth(thread, depth + 1) != GATE_OPEN && !depth && !enter_slowly(thread, stub, a0, a1, a2))
        return CUDA_SUCCESS;
    bool is_work = kind <= CALL_CLEANUP && !depth;
    gate_count_work(thread, is_work);
    uintptr_t result =
        ((any_function *)atomic_load_explicit(&stub->function, memory_order_relaxed))(ARGUMENTS);
    gate_count_work(thread, is_work);
    gate_set_depth(thread, depth);
    void **found = (void **)a1, *found_stub;
    if (kind == CALL_LOOKUP && (CUresult)result == CUDA_SUCCESS && found && (found_stub = stub_for(*found)))
        *found = found_stub;
    return result;
}
