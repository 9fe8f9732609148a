/* The compute share. This is all that the preload needs. */
#pragma once
#include "driver/cuda.h"
#include "quota/session.h"

struct lane;

static inline bool compute_is_on(void)
{
    return false;
}

static inline uint64_t work_shape(const unsigned grid[3], const unsigned block[3])
{
    return grid[0] + block[0];
}
#define compute_before_launch(code, shape, stream) ((void)(code), (void)(shape), (void)(stream), NULL)
#define compute_after_launch(lane, ok) (void)0
#define compute_pause(context) (void)0
#define compute_resume(context, gone) (void)0
#define compute_after_fork() (void)0
