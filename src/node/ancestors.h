/* A quota and those that enclose it, as views. */
#pragma once
#include "node/quotas.h"

/* The quota itself comes first. An enclosing one that cannot be read ends the list. Free with quotas_free. */
bool lineage_read(struct quota_list *lineage, const char *path, struct error *error);

/* The tightest limit on a GPU from this level outwards, or NO_LIMIT. */
uint64_t lineage_limit(const struct quota_list *lineage, size_t first, const struct gpu_id *id);
