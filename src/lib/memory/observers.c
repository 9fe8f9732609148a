#include "lib/memory/observers.h"

static observer *observers[4];
static size_t count;

void observers_add(observer *function)
{
    if (count < COUNT_OF(observers))
        observers[count++] = function;
}

void observers_tell(const struct allocation *block, bool is_charge)
{
    for (size_t i = 0; i < count; i++)
        observers[i](block, is_charge);
}
