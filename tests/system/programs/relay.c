/* Makes a CUDA call for the test, so that this library is on the caller's stack. */
typedef int allocate_function(void *address, unsigned long size);

__attribute__((visibility("default"))) int relay(allocate_function *allocate, void *address,
                                                 unsigned long size);

int relay(allocate_function *allocate, void *address, unsigned long size)
{
    return allocate(address, size);
}
