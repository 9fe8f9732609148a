#include "util/gpu_id.h"

#include <string.h>
#include <strings.h>

static const char hex_digits[] = "0123456789abcdef";

bool gpu_id_equal(const struct gpu_id *a, const struct gpu_id *b)
{
    return memcmp(a->uuid, b->uuid, sizeof a->uuid) == 0 && a->instance == b->instance;
}

struct short_text uuid_text(const uint8_t uuid[16], unsigned digits)
{
    struct short_text result = {"GPU-"};
    char *end = result.text + strlen(result.text);
    for (unsigned i = 0; i < digits && i < 32; i++) {
        if (i == 8 || i == 12 || i == 16 || i == 20)
            *end++ = '-';
        *end++ = hex_digits[uuid[i / 2] >> (i % 2 ? 0 : 4) & 0xF];
    }
    return result;
}

unsigned uuid_parse(const char *text, uint8_t uuid[16])
{
    memset(uuid, 0, 16);
    if (strncasecmp(text, "GPU-", 4) == 0)
        text += 4;
    unsigned digits = 0;
    for (; *text; text++) {
        if (*text == '-' && digits > 0)
            continue;
        const char *digit = strchr(hex_digits, *text >= 'A' && *text <= 'F' ? *text - 'A' + 'a' : *text);
        if (!digit || digits == 32)
            return 0;
        uuid[digits / 2] |= (digit - hex_digits) << (digits % 2 ? 0 : 4);
        digits++;
    }
    return digits;
}

struct short_text gpu_label(const struct gpu_id *id)
{
    struct short_text label = uuid_text(id->uuid, 8);
    if (id->index >= 0)
        str_format(label.text, sizeof label.text, "GPU %d", id->index);
    if (id->instance)
        str_append(label.text, sizeof label.text, " instance %u", id->instance - 1);
    return label;
}
