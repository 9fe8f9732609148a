/* The real ioctl, and the kernel driver's release. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

#define CONTROL_DEVICE "/dev/nvidiactl"
#define UVM_DEVICE "/dev/nvidia-uvm"
#define DRIVER_IOCTL_TYPE 'F'
#define UVM_REQUESTS 128 /* they are bare numbers below this */

enum {
    OLDEST_KNOWN_DRIVER = 515,
    FIRST_DRIVER_WITH_CGROUP_LIMIT = 610,
    NEWEST_KNOWN_DRIVER = 615
};

/* The next ioctl in the lookup order. The library sets it before anything else here is called. */
extern int (*next_ioctl)(int fd, unsigned long number, ...);

/* Sends a request of our own. False if the call itself failed. */
bool rm_ioctl(int fd, unsigned escape, void *body, size_t size);

/* The release's major number, or 0 if it cannot be found out. */
unsigned driver_release(int fd);

/* Whether the descriptor is the driver's control device. Slow. */
bool driver_owns(int fd);
