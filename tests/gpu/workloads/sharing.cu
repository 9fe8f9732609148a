// Shares one block of memory between two workloads, by CUDA IPC or by a VMM descriptor, over a socket
// that the test hands to both.
#include "workload.cuh"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <sys/socket.h>
#include <unistd.h>

constexpr unsigned PATTERN = 0x5eed;

// What crosses the socket. A VMM descriptor travels beside it.
struct Offer {
    bool by_ipc;
    size_t bytes;
    CUipcMemHandle ipc;
};

static Offer offer;
static int descriptor = -1;
static CUmemGenericAllocationHandle handle;
static CUdeviceptr address;
static bool imported;

static void check_transfer(ssize_t done, size_t wanted)
{
    if (done != static_cast<ssize_t>(wanted))
        throw std::runtime_error(std::string("socket: ") + (done < 0 ? strerror(errno) : "the peer is gone"));
}

struct Envelope {
    iovec data = {&offer, sizeof offer};
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
    msghdr message = {};

    Envelope()
    {
        message.msg_iov = &data;
        message.msg_iovlen = 1;
        message.msg_control = control;
        message.msg_controllen = sizeof control;
    }
};

static void send_offer(int socket)
{
    Envelope envelope;
    cmsghdr *rights = CMSG_FIRSTHDR(&envelope.message);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof descriptor);
    memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
    if (offer.by_ipc)
        envelope.message.msg_controllen = 0;
    check_transfer(sendmsg(socket, &envelope.message, MSG_NOSIGNAL), sizeof offer);
}

static void receive_offer(int socket)
{
    Envelope envelope;
    check_transfer(recvmsg(socket, &envelope.message, MSG_WAITALL), sizeof offer);
    if (cmsghdr *rights = CMSG_FIRSTHDR(&envelope.message))
        memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
}

static void map_block()
{
    address = vmm_reserve(offer.bytes);
    vmm_map(address, offer.bytes, handle);
}

static void export_block(bool by_ipc, size_t bytes)
{
    offer = {by_ipc, bytes, {}};
    imported = false;
    if (by_ipc) {
        CHECK(cuMemAlloc(&address, bytes));
        CHECK(cuIpcGetMemHandle(&offer.ipc, address));
    } else {
        handle = vmm_create(bytes, true);
        CHECK(cuMemExportToShareableHandle(&descriptor, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    }
}

static void import_block()
{
    imported = true;
    if (offer.by_ipc)
        CHECK(cuIpcOpenMemHandle(&address, offer.ipc, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    else
        CHECK(cuMemImportFromShareableHandle(&handle, reinterpret_cast<void *>(intptr_t{descriptor}),
                                             CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
}

static void close_descriptor()
{
    if (descriptor >= 0)
        close(descriptor);
    descriptor = -1;
}

static void drop_block()
{
    if (offer.by_ipc && imported) {
        CHECK(cuIpcCloseMemHandle(address));
    } else if (offer.by_ipc) {
        CHECK(cuMemFree(address));
    } else {
        if (address) {
            CHECK(cuMemUnmap(address, offer.bytes));
            CHECK(cuMemAddressFree(address, offer.bytes));
        }
        CHECK(cuMemRelease(handle));
    }
    address = 0;
}

// export ipc|vmm BYTES SOCKET
static void export_command(Arguments &arguments)
{
    bool by_ipc = next<std::string>(arguments) == "ipc";
    export_block(by_ipc, next<size_t>(arguments));
    if (!by_ipc)
        map_block();
    CHECK(cuMemcpyHtoD(address, &PATTERN, sizeof PATTERN));
    CHECK(cuCtxSynchronize());
    send_offer(next<int>(arguments));
    close_descriptor();
}

static void import_command(Arguments &)
{
    import_block();
    if (!offer.by_ipc)
        map_block();
    close_descriptor();
    unsigned seen = 0;
    CHECK(cuMemcpyDtoH(&seen, address, sizeof seen));
    if (seen != PATTERN)
        throw std::runtime_error("the imported memory does not hold what the exporter wrote");
}

// One side acts while the other waits for it.
static void take_turn(int socket, bool ours, void (*act)())
{
    char token = 0;
    if (ours)
        act();
    check_transfer(ours ? send(socket, &token, 1, MSG_NOSIGNAL) : recv(socket, &token, 1, 0), 1);
}

// rounds exporter|importer ipc|vmm COUNT SOCKET
// Each side holds a descriptor and a handle; the rounds go through all 24 orders of letting the four go.
static void rounds(Arguments &arguments)
{
    bool exporter = next<std::string>(arguments) == "exporter";
    bool by_ipc = next<std::string>(arguments) == "ipc";
    int count = next<int>(arguments), socket = next<int>(arguments);
    std::array<int, 4> holders = {0, 1, 2, 3};
    try {
        for (int round = 0; round < count; round++) {
            if (exporter) {
                export_block(by_ipc, 2 * MIB);
                send_offer(socket);
            } else {
                receive_offer(socket);
            }
            take_turn(socket, !exporter, import_block);
            if (!by_ipc && round % 25 == 0) // mapping is slow; this still meets every order
                map_block();
            for (int holder : holders)
                take_turn(socket, (holder < 2) == exporter, holder % 2 ? drop_block : close_descriptor);
            std::next_permutation(holders.begin(), holders.end());
        }
    } catch (...) {
        shutdown(socket, SHUT_RDWR); // or the peer would wait for ever
        throw;
    }
}

static Commands commands = {
    {"export", export_command},
    {"receive", [](Arguments &arguments) { receive_offer(next<int>(arguments)); }},
    {"import", import_command},
    {"close-descriptor", [](Arguments &) { close_descriptor(); }},
    {"drop", [](Arguments &) { drop_block(); }},
    {"rounds", rounds},
};
