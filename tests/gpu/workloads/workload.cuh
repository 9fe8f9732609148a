// What the parts of cuda_workload share. The program obeys one command per line of stdin and answers each
// with "@" and a JSON object, so a test can read the driver's figures while the program stands still.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <istream>
#include <map>
#include <stdexcept>
#include <string>

constexpr size_t MIB = size_t{1} << 20;

using Arguments = std::istream;
using Command = void (*)(Arguments &);

// A static object of this type adds a file's commands to the program.
struct Commands {
    Commands(std::initializer_list<std::pair<const std::string, Command>> commands);
};

template <typename T> T next(Arguments &arguments)
{
    T value{};
    if (!(arguments >> value))
        throw std::runtime_error("an argument is missing or malformed");
    return value;
}

// Adds a field to the answer to the current command.
void answer(const char *key, double value);
void answer(const char *key, const std::string &value);

// A failed call ends the command. The answer's "error" is then the API's name for it, and the call.
void check(CUresult result, const char *call);
void check(cudaError_t result, const char *call);
#define CHECK(call) check(call, #call)

// Makes a context beside the primary one, and leaves it current.
CUcontext create_context();
void use_primary_context();

// Physical memory from the virtual memory API, and the addresses to reach it by.
CUmemGenericAllocationHandle vmm_create(size_t bytes, bool exportable);
CUdeviceptr vmm_reserve(size_t bytes);
void vmm_map(CUdeviceptr address, size_t bytes, CUmemGenericAllocationHandle handle);
