/* A notice tells the other processes on a GPU one instant. It is a read lock on a byte whose offset encodes
 * the GPU, the subject and the instant.
 *
 * Read locks never conflict and need no write access, so all users can post notices, and none can block or
 * remove another's. A killed process leaves nothing behind. Each notice is posted on the driver's control
 * device and on the node directory, so two containers need to share only one of the two. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "util/gpu_id.h"

/* Instants are on the host's clock (clock_host_ns), and are rounded down to this many nanoseconds. */
#define NOTICE_RESOLUTION (INT64_C(1) << 14)

enum subject {
    SUBJECT_HIGH_JOB, /* when a high job last launched */
    SUBJECT_TICKET,   /* when a context joined the queue for turns */
    SUBJECT_YIELDING, /* when a process that yields last launched */
    SUBJECTS,
};

/* One process's notices for one GPU. Zero the rest. */
struct notices {
    const struct gpu_id *gpu;
    const char *directory;
    int control_fd;

    int directory_fd; /* 0 until the first notice is posted */
    int64_t posted[SUBJECTS];
};

/* Replaces this process's notice on the subject, and returns the rounded instant. 0 withdraws it. */
int64_t notice_post(struct notices *notices, enum subject subject, int64_t instant);

/* The earliest notice of any process from `first` up to but not including `end`, or 0. */
int64_t notice_earliest(const struct notices *notices, enum subject subject, int64_t first, int64_t end);

/* Whether another process has posted an instant from `first` up to but not including `end`. */
bool notice_of_another(const struct notices *notices, enum subject subject, int64_t first, int64_t end);
