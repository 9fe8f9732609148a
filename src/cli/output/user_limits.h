/* The output of `limits`: a row for each user, and one for the quota that all users share. */
#pragma once
#include "config/file_check.h"

/* There is at least one row. NO_USER's stands for all the others. */
void print_user_limits(const struct user_config *rows, size_t count);
void print_user_limits_json(const struct user_config *rows, size_t count);
