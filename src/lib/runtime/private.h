/* What the runtime's files share. */
#pragma once
#include "lib/runtime/runtime.h"

// NOLINTNEXTLINE(bugprone-macro-parentheses): a declaration
#define FOR_EACH_MODULE(module) for (const struct module *const *module = modules; *module; module++)

/* Makes fork safe. Must have been called before the lock is first taken. */
void lock_init(void);

/* Finds out which GPU a device is, and enters it in the ledgers. */
bool gpu_identify(struct rm_client rm, uint32_t handle, struct device *device, struct gpu_id *id);

/* The rest is locked. This rises in a child of any kind of fork. */
extern unsigned fork_count;

/* The same for the ledger that other users could cut short, each time the lock is taken. */
void guard_multi_user_ledger(void);

void handle_drop(struct handle *handle, int fd);

struct client *client_new(int fd);
void client_add_engine(struct client *client, uint32_t engine);

/* Drops the clients whose control file has been closed everywhere. */
void clients_drop_closed(int fd);
