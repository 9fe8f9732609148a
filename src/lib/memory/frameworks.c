#include "lib/memory/frameworks.h"

#include <link.h>
#include <string.h>
#include <strings.h>

#include "config/env.h"
#include "lib/memory/observers.h"
#include "quota/frameworks.h"
#include "util/math.h"

#define BULK (512 * MIB)
#define SMALLEST_POOL (32 * MIB)

static int note_object(struct dl_phdr_info *object, size_t size, void *bits)
{
    (void)size;
    if (object->dlpi_name)
        *(uint32_t *)bits |= framework_flags(object->dlpi_name);
    return 0;
}

/* The linker's list has a lock of its own, which is not held while constructors run. */
static uint32_t loaded_frameworks(void)
{
    uint32_t bits = SLOT_WAS_SCANNED;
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

static void observe(const struct allocation *block, bool is_charge)
{
    if (!is_charge)
        return;
    const struct ledger_slot *slots = block->account->slots;
    struct ledger *ledger = &session.hierarchy.levels[0];
    uint64_t data = ledger_slot_bytes(ledger, block->gpu->numbers[0], &slots[0], KIND_DATA);
    uint32_t known = ledger_slot_add_flags(ledger, &slots[0], 0), bits = known;
    if (!(known & SLOT_WAS_SCANNED))
        bits |= loaded_frameworks();
    /* The look is repeated once, when it matters: a framework may have been loaded after the context. */
    if (!(known & SLOT_HELD_BULK) && data >= BULK)
        bits |= SLOT_HELD_BULK | loaded_frameworks();
    if (bits & (FRAMEWORK_JAX | FRAMEWORK_TENSORFLOW) && !(bits & SLOT_PREALLOCATED) &&
        could_be_a_pool(block, data) && is_set_to_preallocate(bits))
        bits |= SLOT_PREALLOCATED;
    for (int level = 0; bits != known && level < session.hierarchy.depth; level++)
        ledger_slot_add_flags(&session.hierarchy.levels[level], &slots[level], bits & ~known);
}

void frameworks_start(void)
{
    observers_add(observe);
}
