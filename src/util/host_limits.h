/* What the machine and the process's cgroups let it use. */
#pragma once
#include <stdint.h>

/* The memory that could be taken without swapping, page cache included. UINT64_MAX if there is no figure. */
uint64_t machine_memory_available(void);
uint64_t cgroup_memory_available(void);

/* At least 1. */
unsigned usable_cpu_count(void);
