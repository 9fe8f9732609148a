#include "quota/frameworks.h"

#include <string.h>

#include "ledger/ledger.h"

/* clang-format off */
const struct framework frameworks[] = {
    {"JAX", {"xla_", "libjax"}, true, FRAMEWORK_JAX, {"/jaxlib/", "xla_cuda_plugin"}, SLOT_PREALLOCATED,
     "set XLA_PYTHON_CLIENT_PREALLOCATE=false to measure that"},
    {"TensorFlow", {"libtensorflow"}, true, FRAMEWORK_TENSORFLOW, {"libtensorflow"}, SLOT_PREALLOCATED,
     "set TF_FORCE_GPU_ALLOW_GROWTH=true to measure that"},
    {"vLLM", {""}, true, FRAMEWORK_VLLM, {"/vllm/_"}, SLOT_HELD_BULK,
     "it fills --gpu-memory-utilization of the total with cache"},
    {"PyTorch", {"libtorch", "libc10"}, .makes_context = true},
    {"ONNX Runtime", {"libonnxruntime"}, .makes_context = true},
    {"ggml", {"libggml"}, .makes_context = true},
    {"NCCL", .file_prefixes = {"libnccl"}},
    {"cuBLAS", .file_prefixes = {"libcublas"}},
    {"cuDNN", .file_prefixes = {"libcudnn"}},
    {"cuFFT", .file_prefixes = {"libcufft"}},
    {"cuSOLVER", .file_prefixes = {"libcusolver"}},
    {"cuSPARSE", .file_prefixes = {"libcusparse"}},
    {"cuRAND", .file_prefixes = {"libcurand"}},
    {"TensorRT", .file_prefixes = {"libnvinfer"}},
    {"NVSHMEM", .file_prefixes = {"libnvshmem"}},
};
/* clang-format on */

const size_t framework_count = COUNT_OF(frameworks);

const struct framework *framework_of_file(const char *name)
{
    for (const struct framework *known = frameworks; known < frameworks + framework_count; known++)
        for (size_t i = 0; i < COUNT_OF(known->file_prefixes); i++)
            if (*known->file_prefixes[i] && str_starts_with(name, known->file_prefixes[i]))
                return known;
    return NULL;
}

uint32_t framework_flags(const char *path)
{
    uint32_t flags = 0;
    for (const struct framework *known = frameworks; known < frameworks + framework_count; known++)
        for (size_t i = 0; i < COUNT_OF(known->path_parts); i++)
            if (*known->path_parts[i] && strstr(path, known->path_parts[i]))
                flags |= known->flag;
    return flags;
}
