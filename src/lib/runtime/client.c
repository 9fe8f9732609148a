/* The driver's clients in this process, and their slots in the ledgers. */
#include <stdlib.h>
#include <string.h>

#include "config/env.h"
#include "lib/runtime/gate.h"
#include "lib/runtime/private.h"
#include "util/clock.h"
#include "util/filelock.h"

enum {
    TESTS_PER_NEW_CLIENT = 16
};

static struct client *clients;
static enum member_state member_state;
static unsigned member_fork_count;

struct client *client_list(void)
{
    return clients;
}

bool client_is_ours(const struct client *client)
{
    return client->fork_count == fork_count;
}

struct client *client_new(int fd)
{
    struct client *client = malloc(sizeof *client);
    if (!client)
        return NULL;
    struct ctl_file ctl = ctl_file_of(fd);
    *client = (struct client){.next = clients,
                              .references = 1,
                              .fork_count = fork_count,
                              .fd = fd,
                              .liveness_lock = liveness_lock_take(&ctl),
                              .node = ctl.node};
    return clients = client;
}

static void leave_slots(struct client *client)
{
    for (int level = 0; level < LEVELS_MAX; level++)
        ledger_leave(&client->slots[level]);
}

void client_release(struct client *client, int fd)
{
    if (--client->references > 0)
        return;
    if (client_is_ours(client))
        liveness_lock_drop(fd, client->liveness_lock);
    if (client->lender && client_is_ours(client))
        client->lender->borrower = NULL;
    if (client->is_retained && client_is_ours(client))
        return;
    leave_slots(client);
    for (struct account *account; (account = client->accounts); free(account))
        client->accounts = account->next;
    struct client **link = &clients;
    while (*link != client)
        link = &(*link)->next;
    *link = client->next;
    free(client);
}

struct client *client_find(struct rm_client rm)
{
    struct handle *handle = handle_find(rm.client, rm.client);
    if (!handle || handle->type != OBJECT_CLIENT)
        return NULL;
    const struct hierarchy *joined = handle->client ? handle->client->hierarchy : NULL,
                           *now = runtime_hierarchy();
    if (handle->client && client_is_ours(handle->client) && (!joined || !now || joined == now))
        return handle->client;
    if (handle->client)
        client_release(handle->client, rm.fd);
    return handle->client = client_new(rm.fd);
}

/* With many clients, passes are spaced out, so that a new one pays for a bounded number of lock tests. */
void clients_drop_closed(int fd)
{
    static unsigned tests_owed;
    if (tests_owed > TESTS_PER_NEW_CLIENT) {
        tests_owed -= TESTS_PER_NEW_CLIENT;
        return;
    }
    tests_owed = 0;
    struct ctl_file ctl = ctl_file_of(fd);
    for (struct handle *handle = handle_first_client(), *next; handle; handle = next) {
        const struct client *client = handle->client;
        next = handle->next;
        tests_owed++;
        if (client && client->liveness_lock && client->node == ctl.node &&
            !file_range_is_locked(fd, client->liveness_lock, 1))
            handle_drop(handle, fd);
    }
}

/* A client that has memory is better than one that has none, and a CUDA client than a graphics client. */
static bool is_better(const struct client *client, const struct client *other)
{
    return !other || (client->hierarchy && (!other->hierarchy || other->engines & ENGINE_GRAPHICS));
}

struct client *client_using_gpu(const uint8_t uuid[16], struct gpu **gpu)
{
    struct client *best = NULL;
    uint32_t number = 0;
    for (const struct handle *top = handle_first_client(); top; top = top->next)
        for (const struct handle *child = top->first_child; top->client && child; child = child->next) {
            struct gpu *used = child->type == OBJECT_DEVICE ? child->device.gpu : NULL;
            if (used && memcmp(used->id.uuid, uuid, sizeof used->id.uuid) == 0 &&
                is_better(top->client, best)) {
                best = top->client;
                number = (uint32_t)top->node.key;
                *gpu = used;
            }
        }
    return best && client_is_ours(best) ? client_find((struct rm_client){best->fd, number}) : NULL;
}

void client_add_engine(struct client *client, uint32_t engine)
{
    client->engines |= engine;
    for (int level = 0; client->hierarchy && level < client->hierarchy->depth; level++)
        ledger_slot_set_engines(&client->hierarchy->levels[level], &client->slots[level], client->engines);
}

const struct ledger_slot *process_slots(const struct hierarchy *hierarchy)
{
    for (const struct client *client = clients; client; client = client->next)
        if (client->is_first && client->hierarchy == hierarchy && client_is_ours(client))
            return client->slots;
    return NULL;
}

static void store_member_state(const struct client *client)
{
    if (!client->is_first || !client_is_ours(client) || member_fork_count != fork_count)
        return;
    for (int level = 0; level < client->hierarchy->depth; level++)
        ledger_set_member_state(&client->hierarchy->levels[level], &client->slots[level], member_state);
}

/* The client that a restore makes takes over the slots of the one that the checkpoint has freed. Joining anew
 * could fail, and a restore cannot be refused. */
static bool borrow_slots(struct client *client, struct hierarchy *hierarchy, const struct ctl_file *ctl)
{
    struct client *first = clients;
    while (first && first->slots != process_slots(hierarchy))
        first = first->next;
    if (gate_state != GATE_CLOSED || !first || first->references || first->borrower)
        return false;
    for (int level = 0; level < hierarchy->depth; level++) {
        struct error ignored;
        client->slots[level] = (struct ledger_slot){.generation = first->slots[level].generation,
                                                    .slot_index = first->slots[level].slot_index};
        ledger_slot_set_liveness(&hierarchy->levels[level], &client->slots[level], client->liveness_lock,
                                 client->node);
        ledger_claim_path(&hierarchy->levels[level], ctl, &ignored);
    }
    first->borrower = client;
    client->lender = first;
    client->hierarchy = hierarchy;
    return true;
}

/* The first slots that a process takes stay with it, since a slot of its own would halve the number of
 * processes that a ledger holds. */
static bool take_slots(struct client *client, struct hierarchy *hierarchy, int fd, struct error *error)
{
    struct ctl_file ctl = ctl_file_of(fd);
    if (borrow_slots(client, hierarchy, &ctl))
        return true;
    struct slot_params params = {.liveness_lock = client->liveness_lock,
                                 .node = client->node,
                                 .process = process_self(),
                                 .rank = environment_rank(),
                                 .local_rank = environment_local_rank()};
    process_command(0, params.command, sizeof params.command);
    for (int level = 0; level < hierarchy->depth; level++) {
        struct ledger *ledger = &hierarchy->levels[level];
        if (!ledger_join(ledger, &params, &ctl, &client->slots[level], error) ||
            (client->liveness_lock && !ledger_claim_path(ledger, &ctl, error))) {
            leave_slots(client);
            return false;
        }
        ledger_slot_add_flags(ledger, &client->slots[level], level ? SLOT_IS_NESTED : 0);
    }
    client->is_retained = client->is_first = !process_slots(hierarchy);
    client->hierarchy = hierarchy;
    client_add_engine(client, 0);
    store_member_state(client);
    return true;
}

const struct ledger_slot *client_writer_slots(const struct client *client, int fd)
{
    if (client_is_ours(client))
        return client->slots;
    struct client *writer = process_slots(client->hierarchy) ? NULL : client_new(fd);
    if (writer) {
        struct error ignored;
        take_slots(writer, client->hierarchy, fd, &ignored);
        client_release(writer, fd);
    }
    return process_slots(client->hierarchy);
}

static struct account *add_account(struct client *client, struct hierarchy *hierarchy, struct gpu *gpu,
                                   int fd, struct error *error)
{
    struct account fresh = {
        .next = client->accounts, .client = client, .gpu = gpu, .depth = hierarchy->depth};
    for (int level = 0; level < hierarchy->depth; level++) {
        struct ledger *ledger = &hierarchy->levels[level];
        int index = ledger_add_gpu(ledger, &gpu->id);
        if (!ledger_prepare_rows(ledger, index, error))
            return NULL;
        fresh.levels[level] = (struct level){.ledger = ledger,
                                             .gpu = index,
                                             .slot = &client->slots[level],
                                             .is_hami = ledger == hierarchy->hami};
    }
    if (!client->hierarchy && !take_slots(client, hierarchy, fd, error))
        return NULL;
    struct account *account = malloc(sizeof *account);
    if (!account) {
        fail(error, "no memory for the table of clients");
        return NULL;
    }
    *account = fresh;
    return client->accounts = account;
}

struct account *client_account(struct client *client, struct gpu *gpu, int fd, struct error *error)
{
    struct hierarchy *hierarchy = client->hierarchy ? client->hierarchy : runtime_hierarchy();
    if (!hierarchy) {
        fail(error, "the quota's ledger is not open");
        return NULL;
    }
    for (int level = 0; level < hierarchy->depth; level++)
        if (!ledger_is_intact(&hierarchy->levels[level]) &&
            !fail_for_damage(&hierarchy->levels[level], error))
            return NULL;
    struct account *account = client->accounts;
    while (account && account->gpu != gpu)
        account = account->next;
    return account ? account : add_account(client, hierarchy, gpu, fd, error);
}

struct account *runtime_account_for_gpu(const uint8_t uuid[16], struct error *error)
{
    struct gpu *gpu;
    struct caller_state caller = runtime_enter();
    runtime_lock();
    struct client *client = client_using_gpu(uuid, &gpu);
    struct account *account = client ? client_account(client, gpu, client->fd, error) : NULL;
    if (account)
        client->is_retained = true;
    else if (!client)
        fail(error, "the library did not see it being opened");
    runtime_unlock();
    runtime_leave(caller);
    return account;
}

void runtime_set_member_state(enum member_state state)
{
    runtime_lock();
    member_state = state;
    member_fork_count = fork_count;
    for (struct client *client = clients; client; client = client->next)
        store_member_state(client);
    runtime_unlock();
}

void runtime_note_activity(void)
{
    runtime_lock();
    int64_t now = clock_ns(CLOCK_REALTIME); /* not before a slot's time of joining */
    for (struct client *client = clients; client; client = client->next)
        for (int level = 0; client->hierarchy && client_is_ours(client) && level < client->hierarchy->depth;
             level++)
            ledger_slot_note_launch(&client->hierarchy->levels[level], &client->slots[level], now);
    runtime_unlock();
}
