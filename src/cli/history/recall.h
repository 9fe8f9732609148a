/* `explain` for a run whose ledger is gone. The functions that return an entry return NULL if there is none,
 * and otherwise a reference for json_decref. */
#pragma once
#include "cli/explain/explain.h"
#include "cli/history/store.h"

/* The newest run with this ID, name or ledger. */
json_t *history_find(const char *name);

/* The newest run that lately ran out of memory on this machine, and has not been repeated. Failing that, and
 * if takes_any is set, the newest that used a GPU. */
json_t *history_find_relevant(bool takes_any);

/* As JSON if there is no page. False if the run's ledger could not be read when it ended. */
bool history_explain(json_t *entry, const struct page *page, struct error *error);

/* Local time, to the minute. */
struct short_text submission_text(const json_t *entry, bool with_year);
