/* The CUDA hooks of cuda_hooks.def. Each has three entry points, so that another preload keeps working and
 * never ends up calling itself:
 * - via_plt is exported, for programs that link libcuda. It calls the next definition, maybe a preload's.
 * - via_dlsym is what a lookup returns in place of libcuda's function. It calls only that function.
 * - via_interposer is returned in place of what another preload's dlsym gives for libcuda, and calls that. */
#include <dlfcn.h>
#include <errno.h>

#include "lib/compute/compute.h"
#include "lib/hooks/cuda_hooks.def"
#include "lib/hooks/hooks.h"
#include "lib/memory/memory.h"
#include "lib/priority/priority.h"
#include "util/patch.h"
#include "util/str.h"

#define LIST(...) __VA_ARGS__

enum {
#define NUMBER(name, ...) HOOK_##name,
    CUDA_HOOKS(NUMBER) HOOK_COUNT
};

enum {
    DEVICES_MAX = 128
};

static const char *const names[] = {
#define NAME(name, ...) #name,
    CUDA_HOOKS(NAME)};

static void *const via_plt[HOOK_COUNT], *const via_dlsym[HOOK_COUNT], *const via_interposer[HOOK_COUNT];
static void *_Atomic in_libcuda[HOOK_COUNT], *_Atomic next_in_order[HOOK_COUNT],
    *_Atomic in_interposer[HOOK_COUNT];
static atomic_bool is_redirected[HOOK_COUNT];
const int cuda_hook_count = HOOK_COUNT;
static struct {
    _Atomic CUcontext context;
    _Atomic unsigned retains_begun, retains_done;
} primaries[DEVICES_MAX];

/* The policies that this thread is in. A call that passes two entry points is handled once, but a preload
 * that turns one kind of call into another, such as a plain allocation into a managed one, is handled for
 * both. */
static THREAD_LOCAL struct {
    bool AS_DATA, MANAGED, FROM_POOL, NOTING_POOL, RELEASING, FREEING, PACED, WAITING, QUERYING, DELEGATE,
        REPLACING;
} is_inside;

int cuda_hook_index(const char *name)
{
    for (int hook = 0; name[0] == 'c' && name[1] == 'u' && hook < HOOK_COUNT; hook++)
        for (size_t i = 2; name[i] == names[hook][i]; i++)
            if (!name[i])
                return hook;
    return -1;
}

static void *libcuda_function(int hook)
{
    void *library = in_libcuda[hook] ? NULL : cuda_library(), *unknown = NULL;
    if (library)
        gate_install();
    /* Only the first answer counts: once it is stored, another thread may redirect the symbol. */
    if (library)
        atomic_compare_exchange_strong(&in_libcuda[hook], &unknown, libc_dlsym(library, names[hook]));
    if (!in_libcuda[hook])
        dlerror(); /* the failure is ours, not the program's */
    return in_libcuda[hook];
}

static void *interposer_function(int hook)
{
    if (!in_interposer[hook])
        in_interposer[hook] = cuda_symbol(names[hook]);
    return in_interposer[hook];
}

static void *next_function(int hook)
{
    if (!next_in_order[hook]) {
        gate_install();
        void *next = libc_dlsym(RTLD_NEXT, names[hook]);
        if (!next)
            dlerror();
        /* A plugin's libcuda is not in the global lookup order. */
        next_in_order[hook] = next ? next : libcuda_function(hook);
    }
    return next_in_order[hook];
}

void *cuda_hook_replace(int hook, void *found)
{
    if (found == via_plt[hook])
        return next_function(hook) ? found : NULL;
    if (found == via_dlsym[hook] || found == libcuda_function(hook))
        return via_dlsym[hook];
    return found == interposer_function(hook) ? via_interposer[hook] : found;
}

void cuda_hook_redirect(int hook)
{
    int saved_errno = errno;
    if (!is_redirected[hook] && libcuda_function(hook)) {
        patch_symbol(cuda_library(), names[hook], via_dlsym[hook]);
        is_redirected[hook] = true;
    }
    errno = saved_errno;
}

/* Matches by address, because libcuda picks among the variants of a name by version and flags. A bypassed
 * copy still replaces what it has redirected, since the active copy may know the function only by that
 * address. */
static CUresult replace_function(CUresult result, void **function)
{
    static atomic_bool has_looked;
    for (int hook = 0; !has_looked && hook < HOOK_COUNT; hook++)
        if (libcuda_function(hook))
            interposer_function(hook);
    has_looked = true;
    for (int hook = 0; result == CUDA_SUCCESS && function && *function && hook < HOOK_COUNT; hook++)
        if (*function == in_libcuda[hook] && (!is_bypassed || is_redirected[hook]))
            *function = via_dlsym[hook];
        else if (*function == in_interposer[hook] && *function != via_dlsym[hook] && !is_bypassed)
            *function = via_interposer[hook];
    return result;
}

static CUresult retain_primary(CUresult (*real)(CUcontext *, CUdevice), CUcontext *context, CUdevice device)
{
    if (device < 0 || device >= DEVICES_MAX)
        return real(context, device);
    primaries[device].retains_begun++;
    CUresult result = real(context, device);
    if (result == CUDA_SUCCESS && context)
        primaries[device].context = *context;
    primaries[device].retains_done++;
    return result;
}

static CUresult release_primary(CUresult (*real)(CUdevice), CUdevice device)
{
    CUcontext context = device >= 0 && device < DEVICES_MAX ? primaries[device].context : NULL;
    if (!context)
        return real(device);
    unsigned retains = primaries[device].retains_done;
    compute_before_destroy(context);
    CUresult result = real(device);
    unsigned flags;
    int is_active = 1;
    if (result == CUDA_SUCCESS &&
        cuda()->cuDevicePrimaryCtxGetState(device, &flags, &is_active) != CUDA_SUCCESS)
        is_active = 0;
    /* Another thread's retain may have recreated the context meanwhile, without our events. */
    compute_after_destroy(context, !is_active || primaries[device].retains_begun != retains);
    if (!is_active)
        managed_context_is_gone(context);
    return result;
}

static CUresult destroy_context(CUresult (*real)(CUcontext), CUcontext context)
{
    if (!context)
        return real(context);
    compute_before_destroy(context);
    CUresult result = real(context);
    compute_after_destroy(context, result == CUDA_SUCCESS);
    if (result == CUDA_SUCCESS)
        managed_context_is_gone(context);
    return result;
}

/* Launches on a green context go through a plain context, whose handle differs. */
static CUresult destroy_green_context(CUresult (*real)(CUcontext), CUcontext green)
{
    CUresult (*convert)(CUcontext *, CUcontext) = cuda_symbol("cuCtxFromGreenCtx");
    CUcontext context = NULL;
    if (!green || !convert || convert(&context, green) != CUDA_SUCCESS)
        return real(green);
    compute_before_destroy(context);
    CUresult result = real(green);
    compute_after_destroy(context, result == CUDA_SUCCESS);
    return result;
}

#define ALWAYS true
#define IF_TIMED compute_may_be_on()
#define IF_PACED (memory_before_launch(), priority_before_launch(), compute_may_be_on())
#define IF_POOLS pools_are_in_use()
#define IF_MANAGED managed_is_in_use()

/* This only labels memory for the reports; the ioctl hook does the counting. */
#define AS_DATA(call, size)                                                     \
    __extension__({                                                             \
        call_context = (struct call_context){.is_data = true, .bytes = (size)}; \
        CUresult call_result = (call);                                          \
        call_context = (struct call_context){0};                                \
        call_result;                                                            \
    })

#define FREEING(call, address, is_synchronous)                   \
    __extension__({                                              \
        uint64_t ticket = managed_before_free(address);          \
        CUresult call_result = (call);                           \
        if (ticket && call_result == CUDA_SUCCESS)               \
            managed_after_free(address, ticket, is_synchronous); \
        call_result;                                             \
    })

/* The shape and stream are evaluated only for a valid call. */
#define PACED(call, is_valid, code, shape, stream)                                                   \
    __extension__({                                                                                  \
        struct stream_state *state = (is_valid) ? compute_before_launch(code, shape, stream) : NULL; \
        CUresult call_result = (call);                                                               \
        if (state)                                                                                   \
            compute_after_launch(state, call_result == CUDA_SUCCESS);                                \
        call_result;                                                                                 \
    })

#define WAITING(call, stream) (compute_before_wait(stream), call)
#define QUERYING(call, correct, ...)     \
    __extension__({                      \
        memory_was_queried = false;      \
        CUresult call_result = (call);   \
        if (call_result == CUDA_SUCCESS) \
            correct(__VA_ARGS__);        \
        call_result;                     \
    })

#define FROM_POOL(call, size, ...) \
    AS_DATA(pools_are_in_use() ? pool_allocate(real, __VA_ARGS__) : (call), size)
#define NOTING_POOL(call, ...) pool_note(call, __VA_ARGS__)

#define RELEASING(call, unused)        \
    __extension__({                    \
        CUresult call_result = (call); \
        pools_refund_released();       \
        call_result;                   \
    })

#define REPLACING(call, function) replace_function(call, function)
#define MANAGED(call, function, ...) function(real, __VA_ARGS__)
#define DELEGATE(call, function, ...) function(real, __VA_ARGS__)

// NOLINTBEGIN(bugprone-macro-parentheses): the parameter and argument lists bring their own
#define ENTRY_POINT(name, entry, target, parameters, arguments, when)       \
    static CUresult name##_##entry parameters                               \
    {                                                                       \
        CUresult(*real) parameters = target[HOOK_##name];                   \
        return (when) ? name##_hook(real, LIST arguments) : real arguments; \
    }

#define DEFINE(name, parameters, arguments, when, policy, ...)                                             \
    __attribute__((noinline)) static CUresult name##_hook(CUresult(*real) parameters, LIST parameters)     \
    {                                                                                                      \
        if (!real)                                                                                         \
            return CUDA_ERROR_NOT_INITIALIZED;                                                             \
        if (&is_inside.policy != &is_inside.REPLACING &&                                                   \
            (is_inside.policy || atomic_load_explicit(&is_bypassed, memory_order_relaxed)))                \
            return real arguments;                                                                         \
        is_inside.policy = true;                                                                           \
        CUresult result = policy(real arguments, __VA_ARGS__);                                             \
        is_inside.policy = false;                                                                          \
        return result;                                                                                     \
    }                                                                                                      \
    ENTRY_POINT(name, via_dlsym, in_libcuda, parameters, arguments, when)                                  \
    ENTRY_POINT(name, via_interposer, in_interposer, parameters, arguments, when)                          \
    EXPORT CUresult name parameters;                                                                       \
    CUresult name parameters                                                                               \
    {                                                                                                      \
        CUresult(*real) parameters = next_in_order[HOOK_##name];                                           \
        return !real || (when) ? name##_hook(next_function(HOOK_##name), LIST arguments) : real arguments; \
    }
// NOLINTEND(bugprone-macro-parentheses)
CUDA_HOOKS(DEFINE)

#define VIA_INTERPOSER(name, ...) name##_via_interposer,
#define VIA_PLT(name, ...) name,
#define VIA_DLSYM(name, ...) name##_via_dlsym,
static void *const via_plt[HOOK_COUNT] = {CUDA_HOOKS(VIA_PLT)};
static void *const via_dlsym[HOOK_COUNT] = {CUDA_HOOKS(VIA_DLSYM)};
static void *const via_interposer[HOOK_COUNT] = {CUDA_HOOKS(VIA_INTERPOSER)};
