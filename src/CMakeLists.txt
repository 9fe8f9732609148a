# One static library for each part, so that an include against the grain fails to link.
function(part name)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.c ${name}/*.h)
  add_library(gpuquota_${name} STATIC ${sources})
  set_target_properties(gpuquota_${name} PROPERTIES LINKER_LANGUAGE C)
  target_include_directories(gpuquota_${name} PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
  target_compile_options(gpuquota_${name} PRIVATE -fno-plt -ffunction-sections -fdata-sections)
  list(TRANSFORM ARGN PREPEND gpuquota_)
  target_link_libraries(gpuquota_${name} PUBLIC ${ARGN} ${CMAKE_DL_LIBS} pthread)
endfunction()

part(base)
part(ledger base)
part(config ledger)
part(quota config)
part(driver base)
part(memory quota driver)
part(compute memory)
part(compat compute)

file(GLOB preload_sources CONFIGURE_DEPENDS preload/*.c preload/*.S)
add_library(gpuquota_library SHARED ${preload_sources})
set_target_properties(gpuquota_library PROPERTIES
  OUTPUT_NAME gpuquota NO_SONAME ON LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(gpuquota_library PRIVATE gpuquota_compat)
# The library's own references to the names it interposes must reach its own definitions.
target_link_options(gpuquota_library PRIVATE LINKER:-Bsymbolic-functions,--gc-sections,-z,nodelete)
# Every process maps it, and pays for each segment and each page touched. Small variables then share a page.
target_link_options(gpuquota_library PRIVATE LINKER:-z,noseparate-code,--sort-section=alignment)
# A sanitizer's runtime calls these before it is ready.
set_source_files_properties(preload/linker.c preload/hooks.c PROPERTIES COMPILE_OPTIONS -fno-sanitize=address,thread)

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS cli/*.c)
add_executable(gpuquota ${cli_sources})
set_target_properties(gpuquota PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_compile_definitions(gpuquota PRIVATE GPUQUOTA_VERSION="${PROJECT_VERSION}")
target_link_libraries(gpuquota PRIVATE gpuquota_quota)
