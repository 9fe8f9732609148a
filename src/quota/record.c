#include "quota/record.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "util/array.h"
#include "util/file.h"
#include "util/hash.h"
#include "util/layout.h"
#include "util/math.h"

#define RECORD_MAGIC "gqrecord"
#define BYTES_MAX (UINT64_C(1) << 50) /* so that no sum over records overflows in practice */

enum {
    RECORD_VERSION = 1,
    FIRST_GPU_SIZE = offsetof(struct record_gpu, suspended), /* what an older writer lacks reads as 0 */
    CHECKED_FROM = offsetof(struct record_header, id),
    /* For a whole walk, so that many damaged files cannot slow it down. */
    REREADS_MAX = 16,
};

ASSERT_SIZE(record_header, 216);
ASSERT_SIZE(record_gpu, 88);
ASSERT_OFFSET(own_record, gpus, sizeof(struct record_header));

void record_init(struct own_record *record, const char *directory, const struct ledger *ledger)
{
    record->header = (struct record_header){
        .version = RECORD_VERSION,
        .header_size = sizeof record->header,
        .gpu_size = sizeof *record->gpus,
        .id = random_u64(),
        .quota = ledger->identity,
        .process = process_self(),
        .state = RECORD_RUNNING,
    };
    memcpy(record->header.magic, RECORD_MAGIC, sizeof record->header.magic);
    str_copy(record->header.name, sizeof record->header.name, quota_name(ledger->path).text);
    str_copy(record->directory, sizeof record->directory, directory);
    record->fd = record->fifo = -1;
}

static uint64_t checksum_of(const void *bytes, size_t size)
{
    return hash_bytes((const char *)bytes + CHECKED_FROM, size - CHECKED_FROM);
}

bool record_publish(struct own_record *record, struct error *error)
{
    struct record_header *header = &record->header;
    size_t size = sizeof *header + header->gpu_count * sizeof *record->gpus;
    uint64_t old_checksum = header->checksum;
    header->checksum = checksum_of(record, size);
    header->heartbeat = clock_host_ns();
    if (record->fd >= 0 && !node_file_was_deleted(record->fd)) {
        if (header->checksum == old_checksum ||
            (file_allocate(record->fd, 0, size) && pwrite(record->fd, record, size, 0) == (ssize_t)size))
            return true;
        header->checksum = old_checksum;
        return fail(error, "cannot write to the node directory %s: %s", record->directory, errno_text(errno));
    }
    if (record->fifo >= 0)
        record_notify(record);
    file_close(record->fd);
    record->fd = node_file_create(record->directory, header->id, RECORD_SUFFIX, record, size, error);
    return record->fd >= 0;
}

void record_beat(struct own_record *record)
{
    struct error ignored;
    if (record_publish(record, &ignored) &&
        pwrite(record->fd, &record->header.heartbeat, sizeof record->header.heartbeat,
               offsetof(struct record_header, heartbeat)) < 0)
        record_withdraw(record); /* the next beat creates it anew */
}

/* The new FIFO is in place before the old one closes, so a woken watcher finds the owner alive. */
void record_notify(struct own_record *record)
{
    int old = record->fifo;
    record->fifo = node_fifo_create(record->directory, record->header.id, NODE_FIFO_SUFFIX);
    file_close(old);
}

void record_withdraw(struct own_record *record)
{
    if (record->fd >= 0 || record->fifo >= 0) {
        node_file_remove(record->directory, record->header.id, NODE_FIFO_SUFFIX);
        node_file_remove(record->directory, record->header.id, RECORD_SUFFIX);
    }
    record_close(record);
}

void record_close(struct own_record *record)
{
    file_close(record->fd);
    file_close(record->fifo);
    record->fd = record->fifo = -1;
}

static bool decode_gpus(struct record *record, const char *bytes)
{
    size_t count = record->header.gpu_count;
    if (!(record->gpus = calloc(count + 1, sizeof *record->gpus)))
        return false;
    for (size_t i = 0; i < count; i++) {
        struct record_gpu *gpu = &record->gpus[i];
        memcpy(gpu, bytes + i * record->header.gpu_size, min_u64(record->header.gpu_size, sizeof *gpu));
        uint64_t *sizes[] = {&gpu->id.size, &gpu->reserved, &gpu->held,
                             &gpu->used,    &gpu->peak,     &gpu->suspended};
        for (size_t j = 0; j < COUNT_OF(sizes); j++)
            *sizes[j] = min_u64(*sizes[j], BYTES_MAX);
        gpu->limit = gpu->limit > BYTES_MAX ? NO_LIMIT : gpu->limit;
        if (record_gpu(record, &gpu->id) != gpu) {
            free(record->gpus);
            return false;
        }
    }
    return true;
}

bool record_decode(struct record *record, const void *bytes, size_t size)
{
    struct record_header *header = &record->header;
    *record = (struct record){0};
    if (size < sizeof *header)
        return false;
    memcpy(header, bytes, sizeof *header);
    size_t whole = header->header_size + (size_t)header->gpu_count * header->gpu_size;
    if (memcmp(header->magic, RECORD_MAGIC, sizeof header->magic) != 0 || header->version != RECORD_VERSION ||
        header->header_size < sizeof *header || header->gpu_size < FIRST_GPU_SIZE ||
        header->gpu_count > LEDGER_GPUS || whole > size || header->checksum != checksum_of(bytes, whole))
        return false;
    header->name[QUOTA_NAME_MAX] = '\0';
    str_sanitize(header->name);
    header->queued_at = max_i64(header->queued_at, 0);
    header->heartbeat = max_i64(header->heartbeat, 0);
    return decode_gpus(record, (const char *)bytes + header->header_size);
}

/* The ID must be the file's, or a link to a colleague's record would count as a second job. */
static bool read_file(struct record *record, const struct node_file *file, int *rereads)
{
    char *bytes = file->size <= RECORD_SIZE_MAX ? malloc(RECORD_SIZE_MAX) : NULL;
    bool is_whole = false;
    for (ssize_t size; bytes && (size = pread(file->fd, bytes, RECORD_SIZE_MAX, 0)) >= 0;) {
        if ((is_whole = record_decode(record, bytes, (size_t)size)) || ++*rereads > REREADS_MAX)
            break;
        sleep_ns(MILLISECOND / 4);
    }
    free(bytes);
    record->owner = file->owner;
    if (is_whole && record->header.id != file->id)
        free(record->gpus);
    return is_whole && record->header.id == file->id;
}

bool record_read(struct record *record, const char *directory, uint64_t id)
{
    struct node_file file;
    if (!node_file_open(directory, id, RECORD_SUFFIX, &file))
        return false;
    bool is_read = read_file(record, &file, &(int){0});
    close(file.fd);
    return is_read;
}

struct reading {
    struct record_list *list;
    int rereads;
};

static bool add_record(const struct node_file *file, void *context)
{
    struct reading *reading = context;
    struct record_list *list = reading->list;
    struct record record, *added;
    if (!read_file(&record, file, &reading->rereads))
        return true;
    if ((added = ARRAY_PUSH(list->items, list->count)))
        *added = record;
    else
        free(record.gpus);
    return added != NULL;
}

static int compare_u64(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

static int compare_records(const void *left, const void *right)
{
    const struct record *a = left, *b = right;
    bool is_queued = record_is_queued(&a->header);
    if (is_queued != record_is_queued(&b->header))
        return is_queued ? -1 : 1;
    if (is_queued)
        return record_is_ahead(&b->header, &a->header) - record_is_ahead(&a->header, &b->header);
    if (a->owner != b->owner)
        return compare_u64(a->owner, b->owner);
    if (a->header.quota != b->header.quota)
        return compare_u64(a->header.quota, b->header.quota);
    return compare_u64(a->header.flags & RECORD_OF_PROCESS, b->header.flags & RECORD_OF_PROCESS);
}

void records_read(struct record_list *list, const char *directory)
{
    *list = (struct record_list){0};
    node_dir_walk(directory, RECORD_SUFFIX, add_record, &(struct reading){.list = list});
    if (list->count)
        qsort(list->items, list->count, sizeof *list->items, compare_records);
}

void records_free(struct record_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        free(list->items[i].gpus);
    free(list->items);
    *list = (struct record_list){0};
}

int record_watch(const char *directory, const struct record *record)
{
    char path[NODE_PATH];
    struct stat status;
    node_file_path(directory, record->header.id, NODE_FIFO_SUFFIX, path);
    for (int attempt = 0; attempt < 3; attempt++) {
        int fd = file_open(path, O_RDONLY | O_UNTRUSTED, 0);
        if (fd < 0 || fstat(fd, &status) != 0 || !S_ISFIFO(status.st_mode) ||
            status.st_uid != record->owner) {
            file_close(fd);
            errno = ENOENT;
            return -1;
        }
        if (read(fd, &(char){0}, 1) != 0) /* 0 means that it has no writer */
            return fd;
        bool was_replaced = node_file_was_deleted(fd);
        close(fd);
        if (!was_replaced)
            break;
    }
    errno = EPIPE;
    return -1;
}

bool record_is_queued(const struct record_header *header)
{
    return header->state >= RECORD_ARRIVING && header->state <= RECORD_STARTING;
}

/* A heartbeat far in the future is forged, and would otherwise never expire. */
bool record_is_stopped(const struct record_header *header, int64_t now)
{
    return header->heartbeat < now - HEARTBEAT_TIMEOUT || header->heartbeat > now + HEARTBEAT_TIMEOUT;
}

bool record_is_ahead(const struct record_header *header, const struct record_header *other)
{
    if (header->priority != other->priority)
        return header->priority > other->priority;
    return header->queued_at != other->queued_at ? header->queued_at < other->queued_at
                                                 : header->id < other->id;
}

bool record_is_same_quota(const struct record *record, const struct record *other)
{
    return other && record->owner == other->owner && record->header.quota == other->header.quota;
}

bool record_is_admitted_run_of(const struct record *record, const struct record_header *own)
{
    const struct record_header *header = &record->header;
    return header->quota == own->quota && record->owner == geteuid() && header->id != own->id &&
           header->state == RECORD_RUNNING && header->flags & RECORD_WAS_ADMITTED;
}

const struct record_gpu *record_gpu(const struct record *record, const struct gpu_id *id)
{
    for (size_t i = 0; i < record->header.gpu_count; i++)
        if (gpu_id_equal(&record->gpus[i].id, id))
            return &record->gpus[i];
    return NULL;
}

const struct record_gpu *record_occupies(const struct record *record, const struct gpu_id *id)
{
    if (record->header.flags & RECORD_IS_SUSPENDED)
        return NULL;
    bool is_starting = record->header.state == RECORD_STARTING;
    const struct record_gpu *gpu =
        is_starting || !record_is_queued(&record->header) ? record_gpu(record, id) : NULL;
    return gpu && (!is_starting || gpu->flags & RECORD_GPU_CLAIMED) ? gpu : NULL;
}
