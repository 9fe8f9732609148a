/* What differs between driver versions. */
#pragma once

#include "abi.h"

#include <stdbool.h>

struct alloc_layout {
    uint32_t size, status_at, params_size_at; /* 0: the form has no such field */
};

/* `growth` is how many bytes an imagined later driver has put before the status of the long form. */
static inline struct alloc_layout alloc_layout(uint32_t version, bool long_form, uint32_t growth)
{
    if (!long_form)
        return version < SERIES(535) ? (struct alloc_layout){32, 24, 0} : (struct alloc_layout){32, 28, 24};
    if (version < SERIES(535))
        return (struct alloc_layout){40 + growth, (version < SERIES(525) ? 32 : 36) + growth, 0};
    return (struct alloc_layout){48 + growth, 40 + growth, 32};
}

static inline uint32_t memory_params_size(uint32_t version)
{
    return version < SERIES(545) ? 120 : 128;
}

static inline uint32_t fb_info_v2_size(uint32_t version)
{
    if (version < SERIES(560))
        return version < SERIES(545) ? 436 : 444;
    return version < SERIES(580) ? 460 : 1028;
}

static inline uint32_t export_info_size(uint32_t version)
{
    return version < SERIES(545) ? 76 : 80;
}

static inline uint32_t uvm_map_size(uint32_t version)
{
    return version <= DRIVER(550, 40, 7) ? 1200 : UVM_MAP_MAX_SIZE;
}

static inline uint32_t uvm_free_status_at(uint32_t version)
{
    return version < SERIES(590) ? 16 : 8;
}

struct samples_layout {
    uint32_t count, sample_size, engine_size;
};
enum {
    SAMPLE_ENGINES_AT = 8,
    ENGINE_FB = 0,
    ENGINE_GR = 1,
    ENGINE_PID_AT = 8,
    ENGINE_OUTSIDER_AT = 120
};

static inline struct samples_layout samples_layout(uint32_t version)
{
    if (version < DRIVER(515, 86, 0) || (version >= SERIES(520) && version < SERIES(525)))
        return (struct samples_layout){100, 472, 116};
    if (version < SERIES(570))
        return (struct samples_layout){72, version < SERIES(550) ? 472 : 704, 116};
    return (struct samples_layout){72, 776, 128};
}

static inline uint32_t samples_size(uint32_t version)
{
    struct samples_layout layout = samples_layout(version);
    return sizeof(struct samples_header) + layout.count * layout.sample_size;
}

static inline bool pid_list_is_translated(uint32_t version)
{
    return version >= DRIVER(535, 113, 0) || (version >= DRIVER(535, 43, 24) && version < DRIVER(535, 44, 0));
}

static inline bool translation_gives_thread(uint32_t version)
{
    return version < DRIVER(570, 148, 8) || (version >= SERIES(575) && version < DRIVER(575, 57, 8));
}

/* The CUDA release that came with a driver, as cuDriverGetVersion gives it. */
static inline int cuda_version(uint32_t version)
{
    static const int releases[][2] = {{595, 13020}, {590, 13010}, {580, 13000}, {575, 12090}, {570, 12080},
                                      {565, 12070}, {560, 12060}, {555, 12050}, {550, 12040}, {545, 12030},
                                      {535, 12020}, {530, 12010}, {525, 12000}, {520, 11080}};
    for (size_t i = 0; i < COUNT_OF(releases); i++)
        if (version >= SERIES(releases[i][0]))
            return releases[i][1];
    return 11070;
}
