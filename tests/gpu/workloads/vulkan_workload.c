/* Takes video memory through Vulkan, on the GPU whose UUID is the argument. It speaks the protocol of
 * workload.cuh, with the commands "init", "memory", "take ROUTE BYTES" and "release". */
#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <vulkan/vulkan.h>

#define PIECE (256ULL << 20)
#define MAX_PIECES 256
#define MAX_GPUS 32
#define VK(name) ((PFN_##name)look_up(instance, #name))

static PFN_vkGetInstanceProcAddr look_up;
static VkInstance instance;
static VkDevice device;
static uint32_t memory_type;
static VkDeviceSize heap_size;
static VkDeviceMemory pieces[MAX_PIECES];
static int piece_count;

static bool succeeded(VkResult result, const char *call)
{
    if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY)
        printf(", \"error\": \"VK_ERROR_OUT_OF_DEVICE_MEMORY from %s\"", call);
    else if (result < 0)
        printf(", \"error\": \"VkResult %d from %s\"", result, call);
    return result >= 0;
}

static void skip(const char *reason)
{
    printf(", \"skip\": \"%s\"", reason);
}

static bool has_uuid(VkPhysicalDevice gpu, const char *uuid)
{
    VkPhysicalDeviceIDProperties id = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ID_PROPERTIES};
    VkPhysicalDeviceProperties2 properties = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2,
                                              .pNext = &id};
    VK(vkGetPhysicalDeviceProperties2)(gpu, &properties);
    char text[48] = "GPU";
    size_t length = strlen(text);
    for (int i = 0; i < (int)VK_UUID_SIZE; i++) {
        bool dash = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        length += snprintf(text + length, sizeof text - length, "%s%02x", dash ? "-" : "", id.deviceUUID[i]);
    }
    return strcmp(text, uuid) == 0;
}

static void open_device(VkPhysicalDevice gpu)
{
    VkPhysicalDeviceMemoryProperties memory;
    VK(vkGetPhysicalDeviceMemoryProperties)(gpu, &memory);
    while (memory_type + 1 < memory.memoryTypeCount &&
           !(memory.memoryTypes[memory_type].propertyFlags & VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT))
        memory_type++;
    heap_size = memory.memoryHeaps[memory.memoryTypes[memory_type].heapIndex].size;

    float priority = 1;
    VkDeviceQueueCreateInfo queue = {
        .sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, .queueCount = 1, .pQueuePriorities = &priority};
    VkDeviceCreateInfo create = {.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                 .queueCreateInfoCount = 1,
                                 .pQueueCreateInfos = &queue};
    succeeded(VK(vkCreateDevice)(gpu, &create, NULL, &device), "vkCreateDevice");
}

static void init(const char *uuid)
{
    void *loader = dlopen("libvulkan.so.1", RTLD_NOW);
    if (!loader) {
        skip("no Vulkan loader (libvulkan.so.1)");
        return;
    }
    look_up = (PFN_vkGetInstanceProcAddr)dlsym(loader, "vkGetInstanceProcAddr");
    VkApplicationInfo application = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                     .apiVersion = VK_API_VERSION_1_1};
    VkInstanceCreateInfo create = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                   .pApplicationInfo = &application};
    VkResult result = VK(vkCreateInstance)(&create, NULL, &instance);
    if (result == VK_ERROR_INCOMPATIBLE_DRIVER) {
        skip("the Vulkan loader finds no driver (see VK_DRIVER_FILES)");
        return;
    }
    VkPhysicalDevice gpus[MAX_GPUS];
    uint32_t count = MAX_GPUS;
    if (!succeeded(result, "vkCreateInstance") ||
        !succeeded(VK(vkEnumeratePhysicalDevices)(instance, &count, gpus), "vkEnumeratePhysicalDevices"))
        return;
    for (uint32_t i = 0; i < count; i++) {
        if (has_uuid(gpus[i], uuid)) {
            open_device(gpus[i]);
            return;
        }
    }
    skip("Vulkan does not list this GPU (see VK_DRIVER_FILES)");
}

static void take(unsigned long long bytes)
{
    VkMemoryAllocateInfo allocate = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                                     .allocationSize = PIECE,
                                     .memoryTypeIndex = memory_type};
    for (unsigned long long taken = 0; taken < bytes && piece_count < MAX_PIECES; taken += PIECE) {
        if (!succeeded(VK(vkAllocateMemory)(device, &allocate, NULL, &pieces[piece_count]),
                       "vkAllocateMemory"))
            return;
        piece_count++;
    }
}

static void release(void)
{
    while (piece_count > 0)
        VK(vkFreeMemory)(device, pieces[--piece_count], NULL);
}

static void obey(const char *line, const char *uuid)
{
    if (strcmp(line, "init\n") == 0)
        init(uuid);
    else if (!device)
        printf(", \"error\": \"no device: init must come first\"");
    else if (strcmp(line, "memory\n") == 0)
        printf(", \"total\": %llu", (unsigned long long)heap_size);
    else if (strncmp(line, "take ", strlen("take ")) == 0)
        take(strtoull(strrchr(line, ' '), NULL, 10));
    else if (strcmp(line, "release\n") == 0)
        release();
    else
        printf(", \"error\": \"unknown command\"");
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: vulkan_workload GPU-UUID\n");
        return 2;
    }
    printf("@{\"pid\": %d}\n", getpid());
    char line[128];
    while (fflush(stdout) == 0 && fgets(line, sizeof line, stdin)) {
        printf("@{\"pid\": %d", getpid());
        obey(line, argv[1]);
        printf("}\n");
    }
    return 0;
}
