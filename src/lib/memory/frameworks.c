/* Notes in a slot's flags what the process has loaded and how it took its memory, so that a report can tell a
 * framework's pool from real need. */
#include <link.h>
#include <string.h>
#include <strings.h>

#include "config/env.h"
#include "lib/memory/allocation.h"
#include "quota/frameworks.h"
#include "util/math.h"

#define BULK (512 * MIB)
#define POOL_MIN (32 * MIB)

static int note_object(struct dl_phdr_info *object, size_t size, void *bits)
{
    (void)size;
    if (object->dlpi_name)
        *(uint32_t *)bits |= framework_flags(object->dlpi_name);
    return 0;
}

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

static bool could_be_a_pool(const struct allocation *allocation, uint64_t data)
{
    const struct account *account = allocation->account;
    uint64_t limits[LEVELS_MAX];
    return allocation->kind == KIND_DATA && !allocation->is_imported && allocation->bytes >= POOL_MIN &&
           saturating_sub(data, allocation->bytes) < allocation->bytes / 16 &&
           allocation->bytes >=
               min_u64(gpu_limits(account->client->hierarchy, account->gpu, limits), account->gpu->id.size) /
                   10;
}

void frameworks_note(const struct allocation *allocation)
{
    const struct level *own = allocation->account->levels;
    uint64_t data = ledger_slot_bytes(own->ledger, own->gpu, own->slot, KIND_DATA);
    uint32_t known = ledger_slot_add_flags(own->ledger, own->slot, 0), bits = known;
    if (!(known & SLOT_WAS_SCANNED))
        bits |= loaded_frameworks();
    /* The scan is repeated once, when it matters: a framework may have been loaded after the context. */
    if (!(known & SLOT_HELD_BULK) && data >= BULK)
        bits |= SLOT_HELD_BULK | loaded_frameworks();
    if (bits & (FRAMEWORK_JAX | FRAMEWORK_TENSORFLOW) && !(bits & SLOT_PREALLOCATED) &&
        could_be_a_pool(allocation, data) && is_set_to_preallocate(bits))
        bits |= SLOT_PREALLOCATED;
    if (bits != known)
        FOR_EACH_LEVEL (level, allocation->account)
            ledger_slot_add_flags(level->ledger, level->slot, bits);
}
