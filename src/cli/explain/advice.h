/* Puts a diagnosis into words. Each text is one paragraph, and empty if there is nothing to say. */
#pragma once
#include "cli/explain/diagnosis.h"

enum {
    PARAGRAPH = 700
};

struct advice {
    char event[PARAGRAPH], cause[PARAGRAPH], fix[PARAGRAPH], note[PARAGRAPH];
};

void advise(struct advice *advice, const struct diagnosis *diagnosis);

/* The short form, on stderr, if the diagnosis is of a failure. */
void advise_briefly(const struct diagnosis *diagnosis);
