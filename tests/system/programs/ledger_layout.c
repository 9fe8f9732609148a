/* Prints, as JSON, the offsets and sizes in a ledger that tests need in order to damage one. */
#include <stdio.h>

#include "ledger/format.h"

#define OFFSET(field) offsetof(struct ledger_file, field)
#define SIZE(field) sizeof(((struct ledger_file *)NULL)->field)
#define FIELD(field) printf("\"%s\": [%zu, %zu], ", #field, OFFSET(field), SIZE(field))

int main(void)
{
    printf("{");
    FIELD(header.layout);
    FIELD(header.layout.version);
    FIELD(header.parent);
    FIELD(header.reserved);
    FIELD(gpus[0]);
    FIELD(gpus[0].paid_until);
    FIELD(gpus[0].has_id);
    FIELD(gpus[0].head);
    FIELD(slots[0]);
    FIELD(slots[0].process.pid);
    FIELD(slots[0].process.uid);
    FIELD(slots[0].joined_at);
    FIELD(slots[0].active_at);
    FIELD(failures[1]);
    FIELD(rows[0][0]);
    printf("\"file\": [0, %d]}\n", LEDGER_FILE_SIZE);
    return 0;
}
