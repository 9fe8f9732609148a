# The simulator is loaded into programs built without sanitizers, so it is always built without them too.
set_property(DIRECTORY PROPERTY LINK_OPTIONS "")
add_compile_options(-fno-sanitize=all -fno-strict-aliasing)
find_package(Threads REQUIRED)

function(gpusim_library target name)
  add_library(${target} SHARED ${ARGN})
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/sim
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN")
  # -Bsymbolic: as in NVIDIA's libraries, a preload cannot come between a library and its own functions.
  target_link_options(${target} PRIVATE -Wl,-Bsymbolic -Wl,-z,defs -Wl,-z,nodelete)
  target_link_libraries(${target} PRIVATE Threads::Threads)
endfunction()

gpusim_library(gpusim-kernel gpusim-kernel
  kernel/alloc.c kernel/controls.c kernel/files.c kernel/ioctl.c kernel/machine.c kernel/memory.c
  kernel/objects.c kernel/pids.c kernel/process.c kernel/scheduler.c kernel/sharing.c kernel/store.c
  kernel/state.c)

gpusim_library(gpusim-preload gpusim preload/open.c preload/stat.c)
target_link_libraries(gpusim-preload PRIVATE gpusim-kernel ${CMAKE_DL_LIBS})

gpusim_library(gpusim-cuda cuda client/rm.c
  cuda/blocks.c cuda/capture.c cuda/checkpoint.c cuda/contents.c cuda/context.c cuda/device.c
  cuda/entry.c cuda/event.c cuda/gate.c cuda/launch.c
  cuda/managed_pool.c cuda/memory.c cuda/objects.c cuda/pool.c cuda/sharing.c cuda/stream.c cuda/vmm.c)
# A checkpoint's copies must stay calls of libc's memcpy.
set_source_files_properties(cuda/contents.c PROPERTIES COMPILE_OPTIONS "-fno-builtin;-U_FORTIFY_SOURCE")
gpusim_library(gpusim-nvml nvidia-ml client/rm.c nvml/device.c nvml/processes.c)
foreach(stand_in gpusim-cuda gpusim-nvml)
  set_target_properties(${stand_in} PROPERTIES SOVERSION 1)
  target_link_libraries(${stand_in} PRIVATE gpusim-kernel)
endforeach()

add_executable(gpuquota-sim launcher/main.c launcher/options.c)
set_target_properties(gpuquota-sim PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN/sim")
target_link_libraries(gpuquota-sim PRIVATE gpusim-kernel)
add_dependencies(gpuquota-sim gpusim-preload gpusim-cuda gpusim-nvml)
