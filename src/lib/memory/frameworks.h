/* Notes in a member's `frameworks` what the process has loaded and how it took its memory, so that a report
 * can tell a framework's pool from real need. */
#pragma once

/* Stored in ledgers. */
enum {
    FRAMEWORK_JAX = 1 << 0,
    FRAMEWORK_TENSORFLOW = 1 << 1,
    FRAMEWORK_VLLM = 1 << 2,

    MEMBER_PREALLOCATED =
        1 << 16,                /* its first data was one large block, and JAX or TensorFlow was to do so */
    MEMBER_HELD_BULK = 1 << 17, /* more data than starting up takes */
    MEMBER_WAS_SCANNED = 1 << 18,
    MEMBER_IS_IN_PROFILE = 1 << 19,
};

void frameworks_start(void);
