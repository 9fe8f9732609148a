/* One process asks which GPU a device is, and the answer serves those for whom it is sure to hold. */
#include <pthread.h>

#include "fixture.h"
#include "ledger/format.h"
#include "lib/runtime/private.h"
#include "util/clock.h"

enum {
    INSTANCE = 3,
    THREADS = 20
};

/* What the driver says, whatever the instance. */
static struct {
    uint8_t name;
    uint64_t size;
    int64_t delay;
    _Atomic int questions;
} driver;

bool __wrap_rm_gpu_identity(struct rm_client rm, uint32_t instance, uint32_t *driver_id, uint8_t uuid[16]);
bool __wrap_rm_gpu_identity(struct rm_client rm, uint32_t instance, uint32_t *driver_id, uint8_t uuid[16])
{
    (void)rm, (void)instance;
    driver.questions++;
    sleep_ns(driver.delay);
    *driver_id = uuid[0] = driver.name;
    return driver.name != 0;
}

bool __wrap_rm_gpu_memory(struct rm_client rm, uint32_t device, uint32_t subdevice, uint64_t *size,
                          uint64_t *free_bytes);
bool __wrap_rm_gpu_memory(struct rm_client rm, uint32_t device, uint32_t subdevice, uint64_t *size,
                          uint64_t *free_bytes)
{
    (void)rm, (void)device, (void)subdevice;
    *size = *free_bytes = driver.size;
    return true;
}

/* The descriptor stands for the container. */
int32_t __wrap_rm_nvml_index(int fd, uint32_t driver_id);
int32_t __wrap_rm_nvml_index(int fd, uint32_t driver_id)
{
    return fd + (int32_t)driver_id;
}

const struct module *const modules[] = {NULL};
static struct hierarchy hierarchy = {.depth = 1};

struct hierarchy *__wrap_runtime_hierarchy(void);
struct hierarchy *__wrap_runtime_hierarchy(void)
{
    return &hierarchy;
}

static int set_up(void **state)
{
    int result = fixture_set_up(state);
    hierarchy.levels[0] = fixture.ledger;
    driver.name = 7;
    driver.size = 16 * GIB;
    driver.delay = 0;
    driver.questions = 0;
    return result;
}

static struct device make_device(uint32_t instance)
{
    return (struct device){.instance = instance,
                           .lookup_ledger = &fixture.ledger,
                           .lookup_sequence = ledger_lookup_sequence(&fixture.ledger, instance)};
}

static struct gpu_id identify(struct device device, int container)
{
    struct gpu_id id;
    gpu_identify((struct rm_client){container, 0}, 0, &device, &id);
    return id;
}

static struct ledger_lookup begin_lookup(struct device device)
{
    struct ledger_lookup lookup;
    uint32_t value;
    assert_int_equal(ledger_lookup_wait(&fixture.ledger, INSTANCE, device.lookup_sequence, &lookup, &value),
                     -1);
    return lookup;
}

TEST(an_answer_serves_earlier_devices_each_with_its_own_index)
{
    struct device first = make_device(INSTANCE), second = make_device(INSTANCE);
    assert_int_equal(identify(first, 100).index, 107);
    struct gpu_id id = identify(second, 200);
    assert_int_equal(driver.questions, 1);
    assert_int_equal(id.uuid[0], 7);
    assert_int_equal(id.size, 16 * GIB);
    assert_int_equal(id.index, 207);
}

TEST(an_instance_number_that_has_passed_to_another_gpu_is_asked_about_again)
{
    /* The count wraps on the way. */
    fixture.ledger.file->header.lookup_sequences[INSTANCE] = UINT32_MAX - 5;
    for (driver.name = 1; driver.name < 8; driver.name++) {
        struct device first = make_device(INSTANCE), second = make_device(INSTANCE);
        assert_int_equal(identify(first, 0).uuid[0], driver.name);
        assert_int_equal(identify(second, 0).uuid[0], driver.name);
        assert_int_equal(driver.questions, driver.name);
    }
}

TEST(a_lookup_that_was_under_way_does_not_serve_a_new_device)
{
    struct gpu_id id = {.uuid = {7}, .size = driver.size};
    struct ledger_lookup lookup = begin_lookup(make_device(INSTANCE));
    driver.name = 8;
    struct device second = make_device(INSTANCE);
    ledger_add_gpu(&fixture.ledger, &id);
    ledger_lookup_finish(&fixture.ledger, &lookup, &id, 7);
    assert_int_equal(identify(second, 0).uuid[0], 8);
}

TEST(an_answer_serves_no_other_instance_and_no_partition)
{
    struct device first = make_device(INSTANCE);
    struct device others[] = {make_device(INSTANCE + 1), make_device(INSTANCE + LEDGER_LOOKUP_KEYS), first};
    others[2].partition = 1;
    identify(first, 0);
    FOR_EACH (other, others) {
        driver.name++;
        assert_int_equal(identify(*other, 0).uuid[0], driver.name);
    }
}

TEST(a_size_that_the_ledger_remembers_wrongly_is_not_passed_on)
{
    identify(make_device(INSTANCE), 0);
    driver.size = 15 * GIB;
    struct device first = make_device(INSTANCE), second = make_device(INSTANCE);
    identify(first, 0);
    assert_int_equal(identify(second, 0).size, 15 * GIB);
}

TEST(a_lookup_that_fails_or_never_ends_is_made_again)
{
    struct device device = make_device(INSTANCE);
    driver.name = 0;
    assert_int_equal(identify(device, 0).size, 0);
    assert_int_equal(ledger_lookup_sequence(&fixture.ledger, INSTANCE) % 2, 0);
    driver.name = 7;
    begin_lookup(device);
    assert_int_equal(identify(device, 0).uuid[0], 7);
    assert_int_equal(ledger_lookup_sequence(&fixture.ledger, INSTANCE) % 2, 0);
}

static void *identify_in_thread(void *device)
{
    return identify(*(struct device *)device, 0).uuid[0] == 7 ? device : NULL;
}

TEST(many_threads_wait_out_a_slow_driver)
{
    pthread_t threads[THREADS];
    struct device device = make_device(INSTANCE);
    ledger_add_gpu(&fixture.ledger, &(struct gpu_id){.uuid = {7}, .size = driver.size});
    driver.delay = 100 * MILLISECOND;
    FOR_EACH (thread, threads)
        assert_int_equal(pthread_create(thread, NULL, identify_in_thread, &device), 0);
    FOR_EACH (thread, threads) {
        void *result;
        pthread_join(*thread, &result);
        assert_non_null(result);
    }
    assert_in_range(driver.questions, 1, THREADS / 2); /* one for each 40 ms */
}

#define LOOKUP_TEST(name) cmocka_unit_test_setup_teardown(name, set_up, fixture_tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        LOOKUP_TEST(an_answer_serves_earlier_devices_each_with_its_own_index),
        LOOKUP_TEST(an_instance_number_that_has_passed_to_another_gpu_is_asked_about_again),
        LOOKUP_TEST(a_lookup_that_was_under_way_does_not_serve_a_new_device),
        LOOKUP_TEST(an_answer_serves_no_other_instance_and_no_partition),
        LOOKUP_TEST(a_size_that_the_ledger_remembers_wrongly_is_not_passed_on),
        LOOKUP_TEST(a_lookup_that_fails_or_never_ends_is_made_again),
        LOOKUP_TEST(many_threads_wait_out_a_slow_driver),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
