/* What a fuzz target is, and a way to cut its input into pieces. Past its end, an input reads as zeros. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define EXPECT(condition)  \
    ((condition) ? (void)0 \
                 : (fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition), abort()))

struct input {
    const uint8_t *next;
    size_t left;
};

static inline void take_bytes(struct input *input, void *to, size_t size)
{
    size_t taken = size < input->left ? size : input->left;
    memset(to, 0, size);
    if (taken)
        memcpy(to, input->next, taken);
    input->next += taken;
    input->left -= taken;
}

/* Of one to four bytes. */
static inline uint32_t take_number(struct input *input, size_t size)
{
    uint32_t number = 0;
    take_bytes(input, &number, size);
    return number;
}
