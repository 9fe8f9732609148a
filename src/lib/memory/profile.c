/* Writes the log of ledger/profile_format.h, with the library that asked for each allocation. */
#include <execinfo.h>
#include <fcntl.h>
#include <link.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/env.h"
#include "ledger/profile_format.h"
#include "lib/memory/allocation.h"
#include "quota/paths.h"
#include "util/clock.h"
#include "util/file.h"

#pragma weak backtrace /* musl has none */

enum {
    FRAMES_MAX = 64
};

static bool can_unwind;

struct search {
    void *frames[FRAMES_MAX];
    int nearest; /* the innermost frame found so far that is not the driver's or ours */
    struct caller_name *caller;
};

static bool object_contains(const struct dl_phdr_info *object, uintptr_t address)
{
    for (const ElfW(Phdr) *part = object->dlpi_phdr; part < object->dlpi_phdr + object->dlpi_phnum; part++)
        if (part->p_type == PT_LOAD && address - object->dlpi_addr - part->p_vaddr < part->p_memsz)
            return true;
    return false;
}

/* Libraries that only pass a request on are never named as its source. */
static bool is_wrapper(const struct dl_phdr_info *object, const char *name)
{
    static const char *const prefixes[] = {"libcuda.so", "libcudart", "libnvidia-", "libGLX_nvidia",
                                           "libvulkan.", "libc.so",   "libc-",      "libpthread",
                                           "libffi",     "_ctypes",   "libasan.",   "libtsan."};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (str_starts_with(name, prefixes[i]))
            return true;
    return object_contains(object, (uintptr_t)&can_unwind) || str_ends_with(name, LEDGER_SUFFIX LINK_SUFFIX);
}

static int search_object(struct dl_phdr_info *object, size_t size, void *context)
{
    (void)size;
    struct search *search = context;
    const char *path = object->dlpi_name ? object->dlpi_name : "", *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    for (int i = 0; i < search->nearest; i++)
        if (object_contains(object, (uintptr_t)search->frames[i] - 1) && !is_wrapper(object, name)) {
            search->nearest = i;
            str_copy(search->caller->text, sizeof search->caller->text, *name ? name : "the program");
        }
    return 0;
}

static bool is_profiled(const struct ledger *ledger)
{
    return ledger_option(ledger, OPTION_PROFILE) == OPTION_ON;
}

/* Not with dladdr, whose lock dlopen holds while a constructor waits for one of libcuda's. */
__attribute__((noinline)) static void unwind(struct caller_name *caller)
{
    struct search search = {.caller = caller};
    search.nearest = can_unwind ? backtrace(search.frames, FRAMES_MAX) : 0;
    dl_iterate_phdr(search_object, &search);
}

void profile_find_caller(const struct hierarchy *hierarchy, struct caller_name *caller)
{
    *caller = (struct caller_name){0};
    for (int level = 0; level < hierarchy->depth && !*caller->text; level++)
        if (is_profiled(&hierarchy->levels[level]))
            unwind(caller);
}

enum {
    LOG_PATH = LEDGER_PATH + sizeof PROFILE_SUFFIX
};

/* Without printf: every process runs this at start-up, and few would otherwise page it in. */
static void name_log(char path[LOG_PATH], const char *ledger)
{
    memcpy(mempcpy(path, ledger, strnlen(ledger, LEDGER_PATH)), PROFILE_SUFFIX, sizeof PROFILE_SUFFIX);
}

/* The log is opened each time, since the program may close any descriptor. */
static void append(const struct ledger *ledger, const struct profile_entry *entry)
{
    char path[LOG_PATH];
    name_log(path, ledger->path);
    int fd = file_open(path, O_WRONLY | O_APPEND | O_UNTRUSTED, 0);
    if (fd < 0)
        return;
    struct stat status;
    struct rlimit file_size;
    const size_t size_max = PROFILE_ENTRIES_MAX * sizeof *entry;
    bool has_room = fstat(fd, &status) == 0 && (size_t)status.st_size < size_max &&
                    getrlimit(RLIMIT_FSIZE, &file_size) == 0 && file_size.rlim_cur > 2 * size_max;
    static bool has_warned;
    if ((!has_room || write(fd, entry, sizeof *entry) != sizeof *entry) && !has_warned) {
        has_warned = true;
        runtime_log("warning: the profile misses changes from here on: %s takes no more", path);
    }
    close(fd);
}

static void log_process_once(struct ledger *ledger, const struct ledger_slot *slot,
                             struct profile_entry entry)
{
    if (ledger_slot_add_flags(ledger, slot, SLOT_IS_IN_PROFILE) & SLOT_IS_IN_PROFILE)
        return;
    struct slot_info info;
    ledger_slot_info(ledger, slot->slot_index, &info);
    entry.type = ENTRY_PROCESS;
    entry.pid = info.process.pid;
    entry.rank = rank_of(info.rank, info.local_rank);
    memcpy(entry.text, info.command, sizeof entry.text - 1);
    append(ledger, &entry);
}

__attribute__((noinline)) static void log_change(const struct allocation *allocation,
                                                 const struct level *level, const struct caller_name *caller)
{
    struct profile_entry entry = {
        .at = clock_ns(CLOCK_MONOTONIC),
        .generation = level->slot->generation,
        .slot_index = level->slot->slot_index,
        .block = (uintptr_t)allocation,
        .bytes = allocation->bytes,
        .tag = allocation->tag,
        .gpu = level->gpu,
        .kind = allocation->kind,
        .type = ENTRY_REFUND,
    };
    if (caller) {
        log_process_once(level->ledger, level->slot, entry);
        entry.type = allocation->is_imported ? ENTRY_IMPORT : ENTRY_CHARGE;
        entry.exporter = shared_mem_exporter(level->ledger, level->gpu, allocation->tag);
        str_copy(entry.text, sizeof entry.text, caller->text);
    }
    append(level->ledger, &entry);
}

void profile_log(const struct allocation *allocation, const struct caller_name *caller)
{
    FOR_EACH_LEVEL (level, allocation->account)
        if (is_profiled(level->ledger))
            log_change(allocation, level, caller);
}

void profile_mark(const struct hierarchy *hierarchy, const char *label)
{
    struct profile_entry entry = {.at = clock_ns(CLOCK_MONOTONIC),
                                  .pid = getpid(),
                                  .rank = rank_of(environment_rank(), environment_local_rank()),
                                  .type = ENTRY_MARK};
    str_copy(entry.text, sizeof entry.text, label);
    runtime_lock();
    for (int level = 0; level < hierarchy->depth; level++)
        if (is_profiled(&hierarchy->levels[level]))
            append(&hierarchy->levels[level], &entry);
    runtime_unlock();
}

/* The first backtrace loads the unwinder with dlopen. That is safe here, but not later, when libcuda
 * holds its own locks. */
void profile_prepare(const char *ledger, void *unused)
{
    (void)unused;
    char path[LOG_PATH];
    void *frame;
    name_log(path, ledger);
    can_unwind = can_unwind || (backtrace && access(path, F_OK) == 0 && backtrace(&frame, 1) > 0);
}
