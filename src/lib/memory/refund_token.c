/* Tokens live in anonymous shared memory, which a fork shares instead of copying. A cell holds a value that
 * is never used again, so a child's stale copy of a token cannot spend a later one. */
#include <sys/mman.h>

#include "lib/memory/allocation.h"

enum {
    CHUNK_CELLS = 4096
};

struct token_cell {
    _Atomic uint64_t value;
    struct token_cell *next_free; /* only the process that mapped it uses this */
};

static struct token_cell *free_cells, *fresh_cells;
static size_t fresh_count;

static struct token_cell *take_cell(void)
{
    struct token_cell *cell = free_cells;
    if (cell) {
        free_cells = cell->next_free;
        return cell;
    }
    if (!fresh_count) {
        fresh_cells =
            mmap(NULL, CHUNK_CELLS * sizeof *cell, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        if (fresh_cells == MAP_FAILED)
            return NULL;
        fresh_count = CHUNK_CELLS;
    }
    return &fresh_cells[--fresh_count];
}

struct refund_token refund_token_new(void)
{
    static uint64_t last_value;
    struct refund_token token = {take_cell(), ++last_value};
    if (token.cell)
        token.cell->value = token.value;
    return token;
}

bool refund_token_spend(struct refund_token token, bool is_owner)
{
    if (!token.cell)
        return true;
    bool is_first = atomic_compare_exchange_strong(&token.cell->value, &token.value, 0);
    if (is_owner) {
        token.cell->next_free = free_cells;
        free_cells = token.cell;
    }
    return is_first;
}

void refund_tokens_after_fork(void)
{
    free_cells = NULL;
    fresh_count = 0;
}
