/* Hashes and unique numbers. Neither is cryptographic. */
#pragma once
#include <stddef.h>
#include <stdint.h>

/* Never 0, so that 0 can mean "free". Ledgers store these values, so the function must not change. */
uint64_t hash_bytes(const void *bytes, size_t size);

/* Differs between calls and between processes, forked ones too. */
uint64_t random_u64(void);
