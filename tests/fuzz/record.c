/* Another user's record, and what a reader does with it. An input that starts with a zero byte has its
 * checksum corrected, as a forger would. */
#include "cli/output/record_json.h"
#include "quota/queue.h"
#include "target.h"
#include "util/hash.h"

static void correct_checksum(uint8_t *bytes, size_t size)
{
    struct record_header header;
    if (size < sizeof header)
        return;
    memcpy(&header, bytes, sizeof header);
    size_t from = offsetof(struct record_header, id);
    size_t whole = header.header_size + (size_t)header.gpu_count * header.gpu_size;
    if (whole >= from && whole <= size)
        header.checksum = hash_bytes(bytes + from, whole - from);
    memcpy(bytes, &header, sizeof header);
}

static void check(struct record *record)
{
    const struct record_header *header = &record->header;
    char clean[sizeof header->name];
    EXPECT(header->gpu_count <= LEDGER_GPUS && strnlen(header->name, sizeof clean) <= QUOTA_NAME_MAX);
    str_copy(clean, sizeof clean, header->name);
    str_sanitize(clean);
    EXPECT(strcmp(clean, header->name) == 0);
    EXPECT(!record_is_ahead(header, header) && *record_wish(header, record->gpus).text);
    EXPECT(*duration_text(clock_host_ns() - header->queued_at).text);
    struct record_list list = {1, record};
    for (const struct record_gpu *gpu = record->gpus; gpu < record->gpus + header->gpu_count; gpu++) {
        EXPECT(record_gpu(record, &gpu->id) == gpu && *gpu_label(&gpu->id).text);
        EXPECT(user_reserved_bytes(&list, record->owner, 0, record->header.quota, &gpu->id, 0).with <=
               UINT64_C(1) << 50);
    }
    char *text;
    size_t length;
    struct json json = {.out = open_memstream(&text, &length)};
    json_begin(&json, NULL, '{');
    json_queue(&json, &list);
    json_end(&json, '}');
    json_record(&json, record);
    fclose(json.out);
    EXPECT(!memchr(text, '\033', length));
    free(text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct input input = {data, size};
    bool is_forged = take_number(&input, 1) == 0;
    size = input.left;
    uint8_t *bytes = malloc(size ? size : 1);
    EXPECT(bytes);
    take_bytes(&input, bytes, size);
    if (is_forged)
        correct_checksum(bytes, size);
    struct record record;
    if (record_decode(&record, bytes, size)) {
        check(&record);
        free(record.gpus);
    }
    free(bytes);
    return 0;
}
