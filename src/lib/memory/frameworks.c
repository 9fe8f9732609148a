#include "lib/memory/frameworks.h"

#include <link.h>
#include <string.h>
#include <strings.h>

#include "config/env.h"
#include "lib/memory/observers.h"
#include "util/math.h"

#define BULK (512 * MIB)
#define SMALLEST_POOL (32 * MIB)

static int note_object(struct dl_phdr_info *object, size_t size, void *bits)
{
    static const struct {
        const char *part;
        uint32_t bit;
    } signs[] = {
        {"/jaxlib/", FRAMEWORK_JAX},
        {"xla_cuda_plugin", FRAMEWORK_JAX},
        {"libtensorflow", FRAMEWORK_TENSORFLOW},
        {"/vllm/_", FRAMEWORK_VLLM},
    };
    (void)size;
    for (size_t i = 0; object->dlpi_name && i < COUNT_OF(signs); i++)
        if (strstr(object->dlpi_name, signs[i].part))
            *(uint32_t *)bits |= signs[i].bit;
    return 0;
}

/* The linker's list has a lock of its own, which is not held while constructors run. */
static uint32_t loaded_frameworks(void)
{
    uint32_t bits = MEMBER_WAS_SCANNED;
    dl_iterate_phdr(note_object, &bits);
    return bits;
}

static bool variable_is(const char *name, const char *word)
{
    const char *value = environment_get(name);
    return value && strcasecmp(value, word) == 0;
}

static bool is_set_to_preallocate(uint32_t bits)
{
    if (bits & FRAMEWORK_JAX)
        return !variable_is("XLA_PYTHON_CLIENT_PREALLOCATE", "false") &&
               !variable_is("XLA_PYTHON_CLIENT_PREALLOCATE", "0") &&
               !variable_is("XLA_PYTHON_CLIENT_ALLOCATOR", "platform");
    return bits & FRAMEWORK_TENSORFLOW && !variable_is("TF_FORCE_GPU_ALLOW_GROWTH", "true");
}

static bool could_be_a_pool(const struct allocation *block, uint64_t data)
{
    uint64_t level_limits[LEVELS_MAX];
    return block->kind == KIND_DATA && !block->is_imported && block->bytes >= SMALLEST_POOL &&
           saturating_sub(data, block->bytes) < block->bytes / 16 &&
           block->bytes >= min_u64(gpu_limits(block->gpu, level_limits), block->gpu->id.size) / 10;
}

/* The newest change reaches its cell only when the count is next read, which is worth doing for a
 * large one. */
static uint64_t data_held(const struct allocation *block)
{
    const struct ledger *ledger = &session.hierarchy.levels[0];
    int gpu = block->gpu->numbers[0];
    struct totals totals;
    if (block->bytes >= SMALLEST_POOL)
        ledger_totals(ledger, gpu, &totals);
    return (uint32_t)ledger->file->rows[gpu][block->account->slots[0].slot_index].cells[KIND_DATA] *
           LEDGER_PAGE;
}

static void observe(const struct allocation *block, bool is_charge)
{
    if (!is_charge)
        return;
    const struct ledger_slot *slots = block->account->slots;
    const struct ledger_file *file = session.hierarchy.levels[0].file;
    uint64_t data = data_held(block);
    uint32_t known = file->slots[slots[0].slot_index].frameworks, bits = known;
    if (!(known & MEMBER_WAS_SCANNED))
        bits |= loaded_frameworks();
    /* The look is repeated once, when it matters: a framework may have been loaded after the context. */
    if (!(known & MEMBER_HELD_BULK) && data >= BULK)
        bits |= MEMBER_HELD_BULK | loaded_frameworks();
    if (bits & (FRAMEWORK_JAX | FRAMEWORK_TENSORFLOW) && !(bits & MEMBER_PREALLOCATED) &&
        could_be_a_pool(block, data) && is_set_to_preallocate(bits))
        bits |= MEMBER_PREALLOCATED;
    for (int level = 0; bits != known && level < session.hierarchy.depth; level++)
        session.hierarchy.levels[level].file->slots[slots[level].slot_index].frameworks |= bits & ~known;
}

void frameworks_start(void)
{
    observers_add(observe);
}
