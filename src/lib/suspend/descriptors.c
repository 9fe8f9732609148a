/* A checkpoint closes libcuda's descriptors, and a restore that cannot open as many again destroys the state.
 * So their places under `ulimit -n` are kept, lest a server's waiting connections take them. */
#include <unistd.h>

#include "lib/suspend/private.h"
#include "util/file.h"

enum {
    SPARE = 16, /* for the ledgers, and for what libcuda opens only for a moment */
    KEPT_MAX = 1024,
};

static int kept[KEPT_MAX];
static unsigned kept_count;
static uint64_t identity;

static bool count_one(int32_t number, void *count)
{
    (void)number;
    ++*(unsigned *)count;
    return true;
}

unsigned descriptors_count(void)
{
    unsigned count = 0;
    proc_walk("/proc/self/fd", count_one, &count);
    return count;
}

/* They are copies of one pipe, by which they can be told from whatever the program has put in their place. */
bool descriptors_keep(unsigned count)
{
    int ends[2];
    if (!kept_count && pipe2(ends, O_CLOEXEC) == 0) {
        close(ends[1]);
        kept[0] = fcntl(ends[0], F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
        close(ends[0]);
        kept_count = kept[0] >= 0;
        identity = file_identity(kept[0]);
    }
    for (; kept_count && kept_count < count + SPARE && kept_count < KEPT_MAX; kept_count++)
        if ((kept[kept_count] = fcntl(kept[0], F_DUPFD_CLOEXEC, STDERR_FILENO + 1)) < 0)
            return false;
    return kept_count;
}

void descriptors_release(void)
{
    while (kept_count)
        if (file_identity(kept[--kept_count]) == identity)
            close(kept[kept_count]);
}
