#include "worker.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define STREAM_NON_BLOCKING 1

struct cuda_calls cuda;

/* The store, which in practice never happens, keeps the compiler from dropping the loop. */
static const char spin_ptx[] = ".version 6.0\n"
                               ".target sm_50\n"
                               ".address_size 64\n"
                               ".visible .global .align 4 .u32 sink;\n"
                               ".visible .entry spin(.param .u64 steps)\n"
                               "{\n"
                               "    .reg .pred %p;\n"
                               "    .reg .u32 %x;\n"
                               "    .reg .u64 %left;\n"
                               "    ld.param.u64 %left, [steps];\n"
                               "    mov.u32 %x, %tid.x;\n"
                               "again:\n"
                               "    setp.eq.u64 %p, %left, 0;\n"
                               "    @%p bra done;\n"
                               "    mad.lo.u32 %x, %x, %x, 12345;\n"
                               "    sub.u64 %left, %left, 1;\n"
                               "    bra again;\n"
                               "done:\n"
                               "    setp.eq.u32 %p, %x, 0x7fffffff;\n"
                               "    @%p st.global.u32 [sink], %x;\n"
                               "    ret;\n"
                               "}\n";

void fail(const char *cause)
{
    fprintf(stderr, "%s: %s\n", program_invocation_short_name, cause);
    exit(1);
}

void check_cuda(int result, const char *call)
{
    if (result == 0)
        return;
    char cause[128];
    if (result == CUDA_ABSENT)
        snprintf(cause, sizeof cause, "this libcuda has no call for %s", call);
    else
        snprintf(cause, sizeof cause, "%s failed with CUDA error %d", call, result);
    fail(cause);
}

void open_gpu(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        fail("this needs an NVIDIA GPU, and libcuda.so.1 cannot be loaded");
#define LOOK_UP(member, symbol, parameters) cuda.member = (__typeof__(cuda.member))dlsym(library, symbol);
    CUDA_CALLS(LOOK_UP)
#undef LOOK_UP
    cuda_handle context = NULL;
    CUDA(init, 0);
    CUDA(retain_context, &context, 0);
    CUDA(set_context, context);
}

cuda_handle create_stream(void)
{
    cuda_handle stream = NULL;
    CUDA(create_stream, &stream, STREAM_NON_BLOCKING);
    return stream;
}

cuda_handle load_spin_kernel(void)
{
    cuda_handle module = NULL, kernel = NULL;
    CUDA(load_module, &module, spin_ptx);
    CUDA(get_function, &kernel, module, "spin");
    return kernel;
}

void launch_spin(cuda_handle kernel, cuda_handle stream, uint64_t steps)
{
    void *parameters[] = {&steps};
    CUDA(launch, kernel, 1, 1, 1, 32, 1, 1, 0, stream, parameters, NULL);
}

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}
