#include "lib/priority/notices.h"

#include "util/file.h"
#include "util/filelock.h"
#include "util/hash.h"
#include "util/math.h"

/* On the control device, the ledger's locks begin at twice this offset. */
#define FIRST_NOTICE (UINT64_C(1) << 59)
#define INSTANTS (INT64_C(1) << 41) /* they wrap after 417 days */

enum {
    GPU_KEYS = 1 << 16,
    SUBJECTS_MAX = 4,
    SEARCH_STEPS_MAX = 64,
};

static uint64_t offset_of(const struct notices *notices, enum subject subject, int64_t instant)
{
    uint64_t gpu =
        (hash_bytes(notices->gpu->uuid, sizeof notices->gpu->uuid) + notices->gpu->instance) % GPU_KEYS;
    return FIRST_NOTICE + (gpu * SUBJECTS_MAX + subject) * INSTANTS + instant / NOTICE_RESOLUTION % INSTANTS;
}

static int open_directory(const struct notices *notices)
{
    return file_open(notices->directory, O_RDONLY | O_DIRECTORY, 0);
}

static void set_locks(const struct notices *notices, enum subject subject, int64_t instant, short type)
{
    file_lock_byte(notices->control_fd, type, offset_of(notices, subject, instant));
    file_lock_byte(notices->directory_fd, type, offset_of(notices, subject, instant));
}

int64_t notice_post(struct notices *notices, enum subject subject, int64_t instant)
{
    int64_t earlier = notices->posted[subject];
    instant -= instant % NOTICE_RESOLUTION;
    if (instant == earlier)
        return instant;
    if (!notices->directory_fd)
        notices->directory_fd = open_directory(notices);
    if (instant)
        set_locks(notices, subject, instant, F_RDLCK);
    if (earlier)
        set_locks(notices, subject, earlier, F_UNLCK);
    return notices->posted[subject] = instant;
}

/* The kernel names any one lock in a range, so the range is narrowed until it has none. Returns how many
 * bytes lie before the first lock. One that begins before the range is some other program's. */
static uint64_t unlocked_length(int fd, uint64_t offset, uint64_t length)
{
    uint64_t start;
    for (int step = 0; length && step < SEARCH_STEPS_MAX; step++) {
        if (file_find_lock(fd, offset, length, &start) != 1 || start < offset)
            break;
        length = start - offset;
    }
    return length;
}

int64_t notice_earliest(const struct notices *notices, enum subject subject, int64_t first, int64_t end)
{
    first = max_i64(first, NOTICE_RESOLUTION) / NOTICE_RESOLUTION;
    uint64_t offset = offset_of(notices, subject, first * NOTICE_RESOLUTION);
    uint64_t whole =
        (uint64_t)max_i64(min_i64(end / NOTICE_RESOLUTION - first, INSTANTS - first % INSTANTS), 0);
    int directory_fd = notices->directory_fd ? notices->directory_fd : open_directory(notices);
    uint64_t length =
        unlocked_length(directory_fd, offset, unlocked_length(notices->control_fd, offset, whole));
    if (!notices->directory_fd)
        file_close(directory_fd);
    return length == whole ? 0 : (first + (int64_t)length) * NOTICE_RESOLUTION;
}

bool notice_of_another(const struct notices *notices, enum subject subject, int64_t first, int64_t end)
{
    int64_t earliest = notice_earliest(notices, subject, first, end);
    if (earliest && earliest == notices->posted[subject])
        return notice_earliest(notices, subject, earliest + NOTICE_RESOLUTION, end);
    return earliest;
}
