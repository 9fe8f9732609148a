# Workloads for the tests on a real GPU. Each is left out where its toolkit is missing, and its tests skip.
set(out ${PROJECT_BINARY_DIR}/tests/gpu)

find_program(GPUQUOTA_NVCC nvcc PATHS /usr/local/cuda/bin)
if(GPUQUOTA_NVCC)
  get_filename_component(cuda_bin ${GPUQUOTA_NVCC} DIRECTORY)
  find_library(GPUQUOTA_LIBCUDA cuda HINTS ${cuda_bin}/../lib64/stubs PATH_SUFFIXES stubs)
endif()

# A sanitized build has no use for these: CUDA cannot start beside ASan's shadow memory.
if(GPUQUOTA_NVCC AND GPUQUOTA_LIBCUDA AND NOT GPUQUOTA_SANITIZE)
  # nvcc is called directly, since CMake's CUDA language would hand it the project's C options.
  set(flags -std=c++17 -O1 -Xcompiler=-Wall,-Wextra
      -gencode=arch=compute_90,code=sm_90 -gencode=arch=compute_75,code=compute_75)
  if(GPUQUOTA_WERROR)
    list(APPEND flags -Werror=all-warnings)
  endif()
  file(GLOB sources CONFIGURE_DEPENDS workloads/*.cu)
  foreach(source ${sources})
    get_filename_component(name ${source} NAME_WE)
    add_custom_command(OUTPUT ${name}.o
      COMMAND ${GPUQUOTA_NVCC} ${flags} -c ${source} -o ${name}.o
      DEPENDS ${source} workloads/workload.cuh VERBATIM)
    list(APPEND objects ${name}.o)
  endforeach()
  get_filename_component(libcuda_dir ${GPUQUOTA_LIBCUDA} DIRECTORY)
  add_custom_command(OUTPUT ${out}/cuda_workload
    COMMAND ${GPUQUOTA_NVCC} ${flags} ${objects} -L${libcuda_dir} -lcuda -o ${out}/cuda_workload
    DEPENDS ${objects} VERBATIM)
  add_custom_target(gpu_cuda_workload ALL DEPENDS ${out}/cuda_workload)
endif()

find_path(GPUQUOTA_VULKAN_INCLUDE vulkan/vulkan.h)
if(GPUQUOTA_VULKAN_INCLUDE AND NOT GPUQUOTA_SANITIZE)
  add_executable(vulkan_workload workloads/vulkan_workload.c)
  target_include_directories(vulkan_workload SYSTEM PRIVATE ${GPUQUOTA_VULKAN_INCLUDE})
  target_link_libraries(vulkan_workload PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(vulkan_workload PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${out})
endif()
