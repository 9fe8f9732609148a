/* Every 32-bit word lives in a 64-bit cell, beside the ticket of the transaction that wrote it. A writer
 * lists its changes in a journal record and commits by swapping its ticket into the head. Whoever comes next
 * applies that record before reading. A cell never goes back to an older ticket, so a writer that wakes up
 * late can do no harm, and a reader that meets a newer ticket knows to start again. */
#include "store.h"
#include "machine.h"

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

typedef _Atomic uint64_t cell;

/* A record is reused after RECORDS tickets, which is safe unless that many threads are in commit() at once
 * and none of them gets through. */
enum {
    RECORDS = 512,
    RECORD_CELLS = 512,
    MAX_ROWS = 40,
    MAX_ROW_WORDS = 36
};
enum {
    HEAD,
    APPLIED,
    LAST_TICKET,
    JOURNAL = 8,
    FIRST_TABLE = JOURNAL + RECORDS * RECORD_CELLS
};

#define WORDS(type) (sizeof(type) / sizeof(uint32_t))
_Static_assert(WORDS(struct object) <= MAX_ROW_WORDS && WORDS(struct gpu) <= MAX_ROW_WORDS, "rows fit");

static const struct {
    uint32_t words, rows;
} shapes[TABLES] = {
    [TABLE_POOL] = {WORDS(struct pool), POOLS},
    [TABLE_GPU] = {WORDS(struct gpu), MAX_GPUS},
    [TABLE_FINISHED] = {WORDS(struct finished), MAX_GPUS *FINISHED_ROWS},
    [TABLE_HASH] = {1, HASH_ROWS},
    [TABLE_OBJECT] = {WORDS(struct object), OBJECT_ROWS},
    [TABLE_MEMORY] = {WORDS(struct memory), OBJECT_ROWS},
};

struct open_row {
    uint32_t address, words;
    _Alignas(8) uint32_t now[MAX_ROW_WORDS], before[MAX_ROW_WORDS];
};

struct txn {
    cell *cells;
    uint32_t head, row_count;
    jmp_buf restart;
    struct open_row rows[MAX_ROWS];
};

static uint32_t address_of(enum table table, uint32_t index)
{
    uint32_t address = FIRST_TABLE;
    for (enum table earlier = 0; earlier < table; earlier++)
        address += shapes[earlier].words * shapes[earlier].rows;
    return index ? address + index * shapes[table].words : address;
}

size_t store_size(void)
{
    return address_of(TABLE_MEMORY, OBJECT_ROWS) * sizeof(cell);
}

static uint32_t ticket_of(uint64_t content)
{
    return content >> 32;
}

static void advance(cell *target, uint32_t ticket, uint32_t word)
{
    uint64_t seen = *target;
    while (ticket_of(seen) < ticket)
        if (atomic_compare_exchange_weak(target, &seen, (uint64_t)ticket << 32 | word))
            return;
}

static cell *record_of(cell *cells, uint32_t ticket)
{
    return cells + JOURNAL + ticket % RECORDS * RECORD_CELLS;
}

/* A record is pairs of address and word. It ends at the first cell that has another ticket. */
static void apply(cell *cells, uint32_t ticket)
{
    if (cells[APPLIED] == ticket)
        return;
    cell *record = record_of(cells, ticket);
    for (int i = 0; i < RECORD_CELLS; i += 2) {
        uint64_t address = record[i], word = record[i + 1];
        if (ticket_of(address) != ticket || ticket_of(word) != ticket)
            break;
        advance(&cells[(uint32_t)address], ticket, (uint32_t)word);
    }
    cells[APPLIED] = ticket;
}

static void load(struct txn *txn, uint32_t address, uint32_t count, uint32_t *words)
{
    for (uint32_t i = 0; i < count; i++) {
        uint64_t content = txn->cells[address + i];
        if (ticket_of(content) > txn->head)
            _longjmp(txn->restart, 1);
        words[i] = (uint32_t)content;
    }
}

static struct open_row *find_open(struct txn *txn, uint32_t address)
{
    for (uint32_t i = 0; i < txn->row_count; i++)
        if (txn->rows[i].address == address)
            return &txn->rows[i];
    return NULL;
}

void *row(struct txn *txn, enum table table, uint32_t index)
{
    uint32_t address = address_of(table, index);
    struct open_row *open = find_open(txn, address);
    if (open)
        return open->now;
    if (txn->row_count == MAX_ROWS || index >= shapes[table].rows)
        abort();
    open = &txn->rows[txn->row_count++];
    open->address = address;
    open->words = shapes[table].words;
    load(txn, address, open->words, open->before);
    return memcpy(open->now, open->before, open->words * sizeof(uint32_t));
}

void peek(struct txn *txn, enum table table, uint32_t index, void *copy)
{
    uint32_t address = address_of(table, index), words[MAX_ROW_WORDS];
    const struct open_row *open = find_open(txn, address);
    if (!open)
        load(txn, address, shapes[table].words, words);
    memcpy(copy, open ? open->now : words, shapes[table].words * sizeof(uint32_t));
}

static uint32_t list_changes(const struct txn *txn, uint32_t changes[RECORD_CELLS])
{
    uint32_t length = 0;
    for (const struct open_row *open = txn->rows; open < txn->rows + txn->row_count; open++)
        for (uint32_t i = 0; i < open->words; i++) {
            if (open->now[i] == open->before[i])
                continue;
            if (length == RECORD_CELLS)
                abort();
            changes[length++] = open->address + i;
            changes[length++] = open->now[i];
        }
    return length;
}

static bool commit(const struct txn *txn)
{
    uint32_t changes[RECORD_CELLS];
    uint32_t length = list_changes(txn, changes);
    if (length == 0)
        return true;
    uint64_t head = txn->head, ticket = ++txn->cells[LAST_TICKET];
    if (ticket > UINT32_MAX)
        abort();
    if (txn->cells[HEAD] != head)
        return false;
    for (uint32_t i = 0; i < length; i++)
        advance(&record_of(txn->cells, ticket)[i], ticket, changes[i]);
    if (!atomic_compare_exchange_strong(&txn->cells[HEAD], &head, ticket))
        return false;
    apply(txn->cells, ticket);
    return true;
}

uint32_t transact(txn_body *body, void *argument)
{
    struct txn txn;
    (void)_setjmp(txn.restart);
    for (;;) {
        txn.cells = machine->store;
        txn.head = (uint32_t)txn.cells[HEAD];
        txn.row_count = 0;
        apply(txn.cells, txn.head);
        uint32_t status = body(&txn, argument);
        if (status != NV_OK || commit(&txn))
            return status;
    }
}

struct single_read {
    enum table table;
    uint32_t index;
    void *copy;
};

static uint32_t read_single(struct txn *txn, void *argument)
{
    struct single_read *read = argument;
    peek(txn, read->table, read->index, read->copy);
    return NV_OK;
}

void read_row(enum table table, uint32_t index, void *copy)
{
    transact(read_single, &(struct single_read){table, index, copy});
}
