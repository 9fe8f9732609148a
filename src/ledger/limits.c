#include "ledger/limits.h"

#include "ledger/ledger.h"
#include "util/math.h"

bool terms_limit_memory(const struct terms *terms)
{
    return terms->memory || terms->rule_count;
}

bool terms_limit_anything(const struct terms *terms)
{
    bool any = terms_limit_memory(terms) || terms->compute;
    for (int i = 0; i < TERMS_INDEXED_SHARES; i++)
        any |= terms->compute_by_index[i] != 0;
    return any;
}

bool gpu_selector_matches(const struct gpu_selector *selector, const struct gpu_id *gpu)
{
    if (selector->digits == 0)
        return selector->index == gpu->index;
    for (unsigned i = 0; i < selector->digits && i < 32; i++)
        if ((selector->uuid[i / 2] ^ gpu->uuid[i / 2]) & (i % 2 ? 0x0F : 0xF0))
            return false;
    return true;
}

static uint32_t rule_count(const struct ledger_header *header)
{
    return min_u64(header->rule_count, TERMS_RULES);
}

static uint64_t rule_key(const struct memory_rule *rule)
{
    return hash_bytes(&rule->gpu, sizeof rule->gpu);
}

static struct ledger_rule *claim_rule(struct ledger_header *header, const struct memory_rule *wanted)
{
    for (uint32_t i = 0; i < TERMS_RULES; i++) {
        struct ledger_rule *rule = &header->rules[i];
        uint64_t seen = 0;
        if (atomic_compare_exchange_strong(&rule->key, &seen, rule_key(wanted)) || seen == rule_key(wanted)) {
            if (!rule->amount)
                rule->gpu = wanted->gpu;
            atomic_raise(&header->rule_count, i + 1);
            return rule;
        }
    }
    return NULL;
}

static void end_other_rules(struct ledger_header *header, const struct terms *terms)
{
    for (uint32_t i = 0; i < rule_count(header); i++) {
        bool kept = false;
        for (uint32_t j = 0; j < terms->rule_count; j++)
            kept |= header->rules[i].key == rule_key(&terms->rules[j]);
        if (!kept)
            header->rules[i].amount = 0;
    }
}

static bool takes(enum terms_change change, uint64_t current, uint64_t given)
{
    return change == TERMS_REPLACE || (given && (change == TERMS_UPDATE || !current));
}

static bool change_memory(struct ledger_header *header, const struct terms *terms, enum terms_change change)
{
    for (uint32_t i = 0; i < terms->rule_count; i++) {
        struct ledger_rule *rule = claim_rule(header, &terms->rules[i]);
        if (!rule)
            return false;
        if (takes(change, rule->amount, terms->rules[i].amount))
            rule->amount = terms->rules[i].amount;
    }
    if (takes(change, header->memory, terms->memory))
        header->memory = terms->memory;
    if (change == TERMS_REPLACE || (change == TERMS_UPDATE && terms->memory))
        end_other_rules(header, terms);
    if (terms_limit_memory(terms))
        header->memory_is_settled = 1;
    return true;
}

static void change_compute(struct ledger_header *header, const struct terms *terms, enum terms_change change)
{
    for (int i = 0; i < TERMS_INDEXED_SHARES && (change != TERMS_FILL || !header->compute); i++) {
        if (takes(change, header->compute_by_index[i], terms->compute_by_index[i]) ||
            (change == TERMS_UPDATE && terms->compute))
            header->compute_by_index[i] = terms->compute_by_index[i];
        if (terms->compute_by_index[i])
            header->is_timed = 1;
    }
    if (takes(change, header->compute, terms->compute))
        header->compute = terms->compute;
    if (terms->compute || terms->choices[CHOICE_TIMING] == CHOICE_ON)
        header->is_timed = 1;
}

uint32_t ledger_compute_share(const struct ledger *ledger, const struct gpu_id *gpu)
{
    const struct ledger_header *header = &ledger->file->header;
    uint32_t share = (uint32_t)gpu->index < TERMS_INDEXED_SHARES ? header->compute_by_index[gpu->index] : 0;
    return min_u64(share ? share : header->compute, SHARE_WHOLE);
}

bool ledger_change_terms(struct ledger *ledger, const struct terms *terms, enum terms_change change)
{
    struct ledger_header *header = &ledger->file->header;
    uint64_t hash = hash_bytes(terms, sizeof *terms);
    if (change == TERMS_REPLACE && header->replaced_by == hash)
        return true;

    bool may_change_memory = change != TERMS_FILL || !header->memory_is_settled;
    if (change != TERMS_FILL || (may_change_memory && !header->compute && terms_limit_anything(terms))) {
        for (int i = 0; i < CHOICE_ROOM; i++)
            if (takes(change, header->choices[i], terms->choices[i]))
                header->choices[i] = terms->choices[i];
        if (takes(change, header->headroom, terms->headroom))
            header->headroom = terms->headroom;
    }
    uint32_t old_share = header->compute;
    change_compute(header, terms, change);
    bool has_room = !may_change_memory || change_memory(header, terms, change);
    for (int gpu = 0; gpu < LEDGER_GPUS && ledger->file->gpus[gpu].key; gpu++) {
        ledger->file->gpus[gpu].terms_changes++;
        if (header->compute > old_share)
            ledger->file->gpus[gpu].paid_until = 0; /* the debt was priced at the old share */
    }
    if (has_room && change == TERMS_REPLACE)
        header->replaced_by = hash;
    return has_room;
}

void ledger_read_terms(const struct ledger *ledger, struct terms *terms)
{
    const struct ledger_header *header = &ledger->file->header;
    *terms =
        (struct terms){.memory = header->memory, .headroom = header->headroom, .compute = header->compute};
    for (int i = 0; i < CHOICE_ROOM; i++)
        terms->choices[i] = header->choices[i];
    for (int i = 0; i < TERMS_INDEXED_SHARES; i++)
        terms->compute_by_index[i] = header->compute_by_index[i];
    for (uint32_t i = 0; i < rule_count(header); i++) {
        uint64_t amount = header->rules[i].amount;
        if (amount)
            terms->rules[terms->rule_count++] = (struct memory_rule){header->rules[i].gpu, amount};
    }
}

/* The most exact rule wins: the longest UUID, then an index, then the amount for every GPU. */
static uint64_t amount_for(const struct ledger_header *header, const struct gpu_id *gpu)
{
    uint64_t amount = header->memory;
    int64_t best_digits = -1;
    for (uint32_t i = 0; i < rule_count(header); i++) {
        const struct ledger_rule *rule = &header->rules[i];
        uint64_t ruled = rule->amount;
        if (ruled && rule->gpu.digits > best_digits && gpu_selector_matches(&rule->gpu, gpu)) {
            amount = ruled;
            best_digits = rule->gpu.digits;
        }
    }
    return amount;
}

uint64_t ledger_limit(const struct ledger *ledger, const struct gpu_id *gpu, uint64_t ceiling)
{
    const struct ledger_header *header = &ledger->file->header;
    uint64_t amount = amount_for(header, gpu);
    if (!amount || amount & AMOUNT_UNLIMITED)
        return NO_LIMIT;
    if (amount & AMOUNT_FRACTION)
        amount = ceiling / MIB * min_u64(amount & ~AMOUNT_FRACTION, AMOUNT_WHOLE) / AMOUNT_WHOLE * MIB;
    return (amount + min_u64(header->headroom, AMOUNT_FRACTION)) & ~(LEDGER_PAGE - 1);
}
