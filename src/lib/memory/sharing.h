/* Memory that leaves its client or arrives from another. On export a block gets a tag, and its charge moves
 * from the account to a share (ledger/shared_mem.h). An importer reads the tag and joins that share, or
 * starts one if the memory comes from outside the quota. Nothing here is ever refused. */
#pragma once
#include "lib/runtime/dispatch.h"

void serve_duplicate(struct request *request);
void serve_share(struct request *request);
void serve_export(struct request *request);
void serve_import(struct request *request);

/* For a tagged block's last release. */
void sharing_let_go(const struct allocation *block, int level, const struct account *writer, int fd);
void sharing_forget(const struct allocation *block);
