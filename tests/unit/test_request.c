/* Decoding requests in each release's layout. The offsets are written out here, apart from the product's. */
#include <sys/ioctl.h>

#include "nvidia/rm_decode.h"
#include "nvidia/rm_ioctl.h"
#include "unit.h"

static unsigned release;
static unsigned char body[184], params[2128];
static struct request request;

/* The linker sends the decoder's calls here, since the real answer is looked up once for a process. */
unsigned __wrap_driver_release(int fd);
unsigned __wrap_driver_release(int fd)
{
    (void)fd;
    return release;
}

static void put(unsigned char *block, size_t offset, uint32_t value)
{
    memcpy(block + offset, &value, sizeof value);
}

static void put_wide(unsigned char *block, size_t offset, uint64_t value)
{
    memcpy(block + offset, &value, sizeof value);
}

static void start(unsigned driver)
{
    release = driver;
    memset(body, 0, sizeof body);
    memset(params, 0, sizeof params);
    put(body, 0, 0xC1);
    put(body, 4, 0xDE);
}

static void start_alloc(unsigned driver, uint32_t class_id, uint64_t bytes)
{
    start(driver);
    put(body, 8, 0x77);
    put(body, 12, class_id);
    put_wide(body, 16, (uintptr_t)params);
    put_wide(params, 64, bytes);
}

static enum request_kind decode(unsigned escape, unsigned size)
{
    request_decode(&request, 3, _IOC(_IOC_READ | _IOC_WRITE, 'F', escape, size), body);
    return request.kind;
}

static void assert_refusal_writes_only(size_t offset)
{
    unsigned char expected[sizeof body];
    memcpy(expected, body, sizeof body);
    put(expected, offset, 0x51);
    request_refuse(&request);
    assert_int_equal(request.result, 0);
    assert_memory_equal(body, expected, sizeof body);
}

TEST(the_status_of_an_allocation_is_where_its_release_has_it)
{
    static const struct {
        unsigned release, size, status;
    } forms[] = {{515, 32, 24}, {515, 40, 32}, {520, 40, 32}, {525, 32, 24}, {525, 40, 36},
                 {530, 32, 24}, {530, 40, 36}, {535, 32, 28}, {535, 48, 40}, {595, 32, 28},
                 {595, 48, 40}, {615, 48, 40}, {0, 48, 40}};
    FOR_EACH (form, forms) {
        start_alloc(form->release, 0x40, 4325376);
        assert_int_equal(decode(0x2B, form->size), REQUEST_ALLOCATE);
        assert_true(request.client == 0xC1 && request.object == 0xDE && request_handle(&request, 0) == 0x77);
        assert_int_equal(request.bytes, 6 * MIB);
        assert_refusal_writes_only(form->status);
    }
}

TEST(sizes_are_rounded_to_the_page_that_is_asked_for)
{
    static const struct {
        uint64_t asked;
        uint32_t page, huge;
        uint64_t rounded;
    } cases[] = {{1, 0, 0, 64 * KIB}, {2 * MIB + 1, 0, 0, 4 * MIB},
                 {1, 1, 0, 4 * KIB},  {2 * MIB + 1, 2, 0, 2 * MIB + 64 * KIB},
                 {1, 3, 1, 2 * MIB},  {1, 3, 2, 512 * MIB}};
    FOR_EACH (row, cases) {
        start_alloc(580, 0x40, row->asked);
        put(params, 24, row->page << 23);
        put(params, 28, row->huge << 20);
        decode(0x2B, 48);
        assert_int_equal(request.bytes, row->rounded);
    }
}

TEST(an_odd_size_is_for_a_known_driver_to_reject_and_unreadable_otherwise)
{
    static const struct {
        unsigned release, escape, size;
        enum request_kind kind;
    } cases[] = {{580, 0x2B, 40, REQUEST_OTHER},      {530, 0x2B, 48, REQUEST_OTHER},
                 {580, 0x4A, 176, REQUEST_OTHER},     {615, 0x2B, 56, REQUEST_OTHER},
                 {620, 0x2B, 56, REQUEST_UNREADABLE}, {620, 0x4A, 176, REQUEST_UNREADABLE},
                 {470, 0x2B, 32, REQUEST_UNREADABLE}, {0, 0x2B, 32, REQUEST_UNREADABLE}};
    FOR_EACH (row, cases) {
        start_alloc(row->release, 0x40, MIB);
        assert_int_equal(decode(row->escape, row->size), row->kind);
        assert_int_equal(request.may_allocate, row->kind == REQUEST_UNREADABLE);
    }
    start_alloc(580, 0x40, MIB);
    put(body, 36, 1); /* serialised */
    assert_int_equal(decode(0x2B, 48), REQUEST_UNREADABLE);
    start_alloc(620, 0x40, MIB);
    put(body, 32, 136); /* the parameters have grown */
    assert_int_equal(decode(0x2B, 48), REQUEST_UNREADABLE);
}

TEST(classes_that_matter_are_told_apart)
{
    static const uint32_t cases[][2] = {{0x0, OBJECT_CLIENT},
                                        {0x1, OBJECT_CLIENT},
                                        {0x41, OBJECT_CLIENT},
                                        {0x80, OBJECT_DEVICE},
                                        {0x2080, OBJECT_SUBDEVICE},
                                        {0xC637, OBJECT_PARTITION},
                                        {0xCBC0, OBJECT_COMPUTE_ENGINE},
                                        {0xC597, OBJECT_GRAPHICS_ENGINE},
                                        {0xA06C, OBJECT_CHANNEL_GROUP},
                                        {0xC36F, OBJECT_CHANNEL},
                                        {0xCA6F, OBJECT_CHANNEL}};
    FOR_EACH (row, cases) {
        start_alloc(580, (*row)[0], 0);
        assert_int_equal(decode(0x2B, 48), REQUEST_CREATE);
        assert_int_equal(request.type, (*row)[1]);
    }
    start_alloc(580, 0x3E, GIB + 1);
    assert_int_equal(decode(0x2B, 48), REQUEST_ALLOCATE_SYSTEM);
    assert_int_equal(request.bytes, GIB + 4 * KIB);
    put_wide(body, 32, GIB - 1);
    assert_int_equal(decode(0x27, 56), REQUEST_ALLOCATE_SYSTEM);
    assert_int_equal(request_allocated(&request), GIB);
    assert_refusal_writes_only(40);
    start_alloc(580, 0x50A0, GIB);
    assert_int_equal(decode(0x2B, 48), REQUEST_OTHER);
}

TEST(heap_functions_allocate_only_physical_video_memory)
{
    static const struct {
        uint32_t function, attr, size;
    } forms[] = {{2, 56, 88}, {14, 56, 80}, {6, 64, 0}};
    FOR_EACH (form, forms) {
        start(580);
        put(body, 8, form->function);
        if (form->size) {
            put_wide(body, form->size, 3 * MIB);
        } else {
            put(body, 56, 768);
            put(body, 60, 4096);
        }
        assert_int_equal(decode(0x4A, 184), REQUEST_ALLOCATE);
        assert_int_equal(request.bytes, 4 * MIB);
        assert_refusal_writes_only(20);
        put(body, 52, 0x80000);
        assert_int_equal(decode(0x4A, 184), REQUEST_OTHER);
        put(body, 52, 0);
        put(body, form->attr, 1 << 25);
        assert_int_equal(decode(0x4A, 184), REQUEST_ALLOCATE_SYSTEM);
    }
}

TEST(controls_are_known_by_command_and_size)
{
    static const uint32_t cases[][3] = {
        {0x20801301, 16, REQUEST_MEMORY_INFO}, {0x20801303, 436, REQUEST_MEMORY_INFO},
        {0x20801303, 0, REQUEST_OTHER},        {0x3D05, 24, REQUEST_EXPORT},
        {0x3D06, 20, REQUEST_IMPORT},          {0x3D0B, 24, REQUEST_OTHER},
        {0x3D0B, 2128, REQUEST_EXPORT},        {0x1234, 16, REQUEST_OTHER},
        {0x3D0C, 652, REQUEST_IMPORT}};
    FOR_EACH (row, cases) {
        start_alloc(580, 0, 0);
        put(body, 8, (*row)[0]);
        put(body, 24, (*row)[1]);
        put(params, 648, 5 << 16 | 999);
        assert_int_equal(decode(0x2A, 32), (*row)[2]);
    }
    assert_int_equal(request.handle_count, 128); /* no more than the block has room for */
    assert_int_equal(request.first_slot, 5);
}

TEST(a_wrapped_request_is_unwrapped)
{
    start_alloc(580, 0x40, GIB);
    uint64_t wrapper[] = {UINT64_C(48) << 32 | 0x2B, (uintptr_t)body};
    request_decode(&request, 3, _IOWR('F', 0xD3, wrapper), wrapper);
    assert_int_equal(request.bytes, GIB);
    assert_refusal_writes_only(40);
    wrapper[1] = 0;
    request_decode(&request, 3, _IOWR('F', 0xD3, wrapper), wrapper);
    assert_int_equal(request.kind, REQUEST_OTHER);
}

TEST(null_blocks_and_other_devices_are_left_alone)
{
    start_alloc(580, 0x40, GIB);
    request_decode(&request, 3, _IOC(_IOC_READ | _IOC_WRITE, 'T', 0x2B, 48), body);
    assert_int_equal(request.kind, REQUEST_OTHER);
    request_decode(&request, 3, _IOC(_IOC_READ | _IOC_WRITE, 'F', 0x2B, 48), NULL);
    assert_int_equal(request.kind, REQUEST_OTHER);
    put_wide(body, 16, 0);
    assert_int_equal(decode(0x2B, 48), REQUEST_OTHER);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_status_of_an_allocation_is_where_its_release_has_it),
        cmocka_unit_test(sizes_are_rounded_to_the_page_that_is_asked_for),
        cmocka_unit_test(an_odd_size_is_for_a_known_driver_to_reject_and_unreadable_otherwise),
        cmocka_unit_test(classes_that_matter_are_told_apart),
        cmocka_unit_test(heap_functions_allocate_only_physical_video_memory),
        cmocka_unit_test(controls_are_known_by_command_and_size),
        cmocka_unit_test(a_wrapped_request_is_unwrapped),
        cmocka_unit_test(null_blocks_and_other_devices_are_left_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
