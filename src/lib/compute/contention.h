/* Finds how much of the time between a context's events was its own GPU time. This is pure arithmetic.
 *
 * Spans on parallel streams overlap, and count once. A span also includes the time slices of other contexts.
 * To find those, a probe event is regularly recorded on an idle stream. It is stamped promptly if the context
 * is on the GPU, and otherwise in the context's next slice. The fraction of prompt probes within the spans is
 * the fraction of the spans that was ours. A zeroed struct is a valid initial state. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

enum {
    CONTENTION_SPANS = 32,
    CONTENTION_PROBES = 128
};

/* On the GPU's clock. */
struct span {
    int64_t start, end;
};

enum presence {
    ABSENT,
    PRESENT,
    /* Late, but sent early in one of our slices. While a kernel outlasts its slices, the GPU defers some
     * probes to the next slice. */
    PRESENT_IF_KERNEL_IS_LONG,
};

struct contention {
    struct span spans[CONTENTION_SPANS]; /* disjoint, in no order */
    unsigned span_count;

    struct {
        int64_t sent;
        enum presence presence;
    } probes[CONTENTION_PROBES];
    uint64_t probe_count;
    int64_t lowest_delays[2]; /* GPU clock minus host clock, in this window of probes and the last */
    int64_t last_probed;      /* on the host's clock */
    int64_t slice;            /* the context's time slice; 0 is the driver's default */
    int64_t slice_starts[2];  /* the newest first */

    double seen, present; /* exponentially decaying counts of the probes within spans */
    int64_t counted_until;
    uint64_t prompt_in_a_row;
    bool kernels_are_long;
};

/* The host's clock just before and after the probe was recorded, and its timestamp. Returns whether the
 * context was on the GPU. */
bool contention_add_probe(struct contention *contention, int64_t before, int64_t after, int64_t stamp);

/* Returns the part of the span that no earlier one covered. */
int64_t contention_add_span(struct contention *contention, struct span span, unsigned launches);

/* From 1/8 to 1. */
double contention_own_fraction(const struct contention *contention);
