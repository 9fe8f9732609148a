/* Managed memory. No request to the kernel driver sizes it, so it is counted at the CUDA calls, in full:
 * any part of it may move to the GPU at any time. These functions take the session lock themselves. */
#pragma once
#include <stdatomic.h>

#include "nvidia/cuda.h"

CUresult managed_allocate(CUresult (*allocate)(CUdeviceptr *, size_t, unsigned), CUdeviceptr *address,
                          size_t bytes, unsigned flags);

extern _Atomic size_t managed_range_count;

static inline bool managed_is_in_use(void)
{
    return atomic_load_explicit(&managed_range_count, memory_order_relaxed) > 0;
}

/* Around a call that frees a pointer. The ticket is 0 for any pointer that is not managed. */
uint64_t managed_before_free(CUdeviceptr address);
void managed_after_free(CUdeviceptr address, uint64_t ticket);

void managed_context_is_gone(CUcontext context);
