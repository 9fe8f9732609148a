#include "lib/memory/profile.h"

#include <execinfo.h>
#include <fcntl.h>
#include <link.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ledger/ledger.h"
#include "lib/memory/frameworks.h"
#include "lib/memory/observers.h"
#include "quota/paths.h"
#include "util/clock.h"

#pragma weak backtrace /* musl has none */

enum {
    DEEPEST_FRAME = 64
};

static bool can_unwind;

struct search {
    void *frames[DEEPEST_FRAME];
    int nearest; /* the innermost frame found so far that is not the driver's or ours */
    char *name;
    size_t room;
};

static bool object_holds(const struct dl_phdr_info *object, uintptr_t address)
{
    for (const ElfW(Phdr) *part = object->dlpi_phdr; part < object->dlpi_phdr + object->dlpi_phnum; part++)
        if (part->p_type == PT_LOAD && address - object->dlpi_addr - part->p_vaddr < part->p_memsz)
            return true;
    return false;
}

static bool only_passes_calls_on(const struct dl_phdr_info *object, const char *name)
{
    static const char *const prefixes[] = {"libcuda.so", "libcudart", "libnvidia-", "libGLX_nvidia",
                                           "libvulkan.", "libc.so",   "libc-",      "libpthread",
                                           "libffi",     "_ctypes",   "libasan.",   "libtsan."};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (str_starts_with(name, prefixes[i]))
            return true;
    return object_holds(object, (uintptr_t)&can_unwind) || str_ends_with(name, LEDGER_SUFFIX LINK_SUFFIX);
}

static int search_object(struct dl_phdr_info *object, size_t size, void *context)
{
    (void)size;
    struct search *search = context;
    const char *path = object->dlpi_name ? object->dlpi_name : "", *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    for (int i = 0; i < search->nearest; i++)
        if (object_holds(object, (uintptr_t)search->frames[i] - 1) && !only_passes_calls_on(object, name)) {
            search->nearest = i;
            str_copy(search->name, search->room, *name ? name : "the program");
        }
    return 0;
}

/* Not dladdr: that takes the lock which dlopen holds while a constructor waits for the session's. */
static void name_the_caller(char *name, size_t room)
{
    struct search search = {.name = name, .room = room};
    search.nearest = can_unwind ? backtrace(search.frames, DEEPEST_FRAME) : 0;
    dl_iterate_phdr(search_object, &search);
}

enum {
    LOG_PATH = LEDGER_PATH + sizeof PROFILE_SUFFIX
};

/* Every process comes by at start-up, and few would otherwise page in printf. */
static void name_log(char path[LOG_PATH], const char *ledger)
{
    memcpy(mempcpy(path, ledger, strnlen(ledger, LEDGER_PATH)), PROFILE_SUFFIX, sizeof PROFILE_SUFFIX);
}

/* The log is opened each time, since the program may close any descriptor. */
static void append(const struct ledger *ledger, const struct profile_entry *entry)
{
    char path[LOG_PATH];
    name_log(path, ledger->path);
    int fd = open(path, O_WRONLY | O_APPEND | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return;
    struct stat status;
    struct rlimit file_size;
    const size_t most = PROFILE_ENTRIES_MAX * sizeof *entry;
    bool has_room = fstat(fd, &status) == 0 && (size_t)status.st_size < most &&
                    getrlimit(RLIMIT_FSIZE, &file_size) == 0 && file_size.rlim_cur > 2 * most;
    static bool has_warned;
    if ((!has_room || write(fd, entry, sizeof *entry) != sizeof *entry) && !has_warned) {
        has_warned = true;
        log_msg("warning: the profile misses changes from here on: %s takes no more", path);
    }
    close(fd);
}

static void introduce(struct ledger *ledger, const struct ledger_slot *slot, struct profile_entry entry)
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

__attribute__((noinline)) static void log_change(const struct allocation *block, bool is_charge, int level)
{
    struct ledger *ledger = &session.hierarchy.levels[level];
    struct profile_entry entry = {
        .at = clock_ns(CLOCK_MONOTONIC),
        .generation = block->account->slots[level].generation,
        .slot_index = block->account->slots[level].slot_index,
        .block = (uintptr_t)block,
        .bytes = block->bytes,
        .tag = block->tag,
        .gpu = block->gpu->numbers[level],
        .kind = block->kind,
        .type = ENTRY_REFUND,
    };
    if (is_charge) {
        introduce(ledger, &block->account->slots[level], entry);
        entry.type = block->is_imported ? ENTRY_IMPORT : ENTRY_CHARGE;
        entry.exporter = shared_mem_exporter(ledger, entry.gpu, block->tag);
        name_the_caller(entry.text, sizeof entry.text);
    }
    append(ledger, &entry);
}

static void observe(const struct allocation *block, bool is_charge)
{
    for (int level = 0; level < session.hierarchy.depth; level++)
        if (ledger_option(&session.hierarchy.levels[level], OPTION_PROFILE) == OPTION_ON)
            log_change(block, is_charge, level);
}

/* The first backtrace loads the unwinder with dlopen. That is safe here, and never under the session's lock
 * or libcuda's. */
void profile_prepare(const char *ledger, void *unused)
{
    (void)unused;
    char path[LOG_PATH];
    void *frame;
    name_log(path, ledger);
    can_unwind = can_unwind || (backtrace && access(path, F_OK) == 0 && backtrace(&frame, 1) > 0);
}

void profile_start(void)
{
    observers_add(observe);
}
