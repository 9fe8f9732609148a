# scripts/lint checks the direction of the includes between these folders.
function(static_library name)
  list(TRANSFORM ARGN APPEND .c OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  add_library(${name} STATIC ${sources})
  target_include_directories(${name} PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
  target_compile_options(${name} PRIVATE -fno-plt -ffunction-sections -fdata-sections)
  target_link_libraries(${name} PUBLIC ${CMAKE_DL_LIBS} pthread)
endfunction()

# What the library and the command have in common.
static_library(gpuquota_common util/* nvidia/* ledger/* config/* hami/* quota/*)
target_compile_definitions(gpuquota_common PUBLIC GPUQUOTA_VERSION="${PROJECT_VERSION}")

# The library without its hooks, so that unit tests can link it.
static_library(gpuquota_modules lib/* lib/runtime/* lib/memory/* lib/compute/* lib/priority/*
  lib/suspend/*)
target_link_libraries(gpuquota_modules PUBLIC gpuquota_common)

file(GLOB hook_sources CONFIGURE_DEPENDS lib/hooks/*.c lib/hooks/*.S)
add_library(gpuquota_library SHARED ${hook_sources})
set_target_properties(gpuquota_library PROPERTIES
  OUTPUT_NAME gpuquota NO_SONAME ON LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(gpuquota_library PRIVATE gpuquota_modules)
# The library's own references to the names it interposes must reach its own definitions.
target_link_options(gpuquota_library PRIVATE LINKER:-Bsymbolic-functions,--gc-sections,-z,nodelete)
# Lazy binding would enter the dynamic loader under our locks.
target_compile_options(gpuquota_library PRIVATE -fno-plt)
# Every process maps it, and pays for each segment and each page touched. Small variables then share a page.
target_link_options(gpuquota_library PRIVATE LINKER:-z,noseparate-code,--sort-section=alignment)
# A sanitizer's runtime calls these before it is ready.
set_source_files_properties(lib/hooks/dlsym.c lib/hooks/cuda.c util/dynamic_section.c
  PROPERTIES COMPILE_OPTIONS -fno-sanitize=address,thread)

# What the command needs beyond gpuquota_common. It runs in any image, so it has no shared dependency but libc:
# jansson is linked statically, and libmicrohttpd is loaded by `metrics --listen` alone.
find_library(JANSSON_LIBRARY libjansson.a)
find_path(JANSSON_INCLUDE_DIR jansson.h)
find_file(MICROHTTPD_HEADER microhttpd.h NO_CMAKE_FIND_ROOT_PATH)
if(NOT JANSSON_LIBRARY OR NOT JANSSON_INCLUDE_DIR OR NOT MICROHTTPD_HEADER)
  message(FATAL_ERROR "The build needs libjansson.a, jansson.h and microhttpd.h; see scripts/packages/build")
endif()
# Copied, so that a cross build does not search the host's other headers.
configure_file(${MICROHTTPD_HEADER} generated/microhttpd.h COPYONLY)
# Joins files of the profile's page into the bytes of a C array.
function(embed name)
  foreach(part ${ARGN})
    file(READ cli/profile/page/${part} bytes HEX)
    string(APPEND all ${bytes})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cli/profile/page/${part})
  endforeach()
  string(REGEX REPLACE "(..)" "'\\\\x\\1'," all ${all})
  file(GENERATE OUTPUT generated/${name}.inc CONTENT "${all}\n")
endfunction()
embed(page.html page.html)
embed(page.js format.js series.js plot.js page.js)
add_library(gpuquota_cli_deps INTERFACE)
target_include_directories(gpuquota_cli_deps SYSTEM INTERFACE ${CMAKE_CURRENT_BINARY_DIR}/generated ${JANSSON_INCLUDE_DIR})
target_link_libraries(gpuquota_cli_deps INTERFACE gpuquota_common ${JANSSON_LIBRARY})

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS cli/*.c node/*.c)
add_executable(gpuquota ${cli_sources})
set_target_properties(gpuquota PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(gpuquota PRIVATE gpuquota_cli_deps)
