find_library(GPUQUOTA_CMOCKA cmocka)
if(NOT GPUQUOTA_CMOCKA)
  message(WARNING "cmocka was not found, so the unit tests cannot be built; install libcmocka-dev")
  add_test(NAME cmocka_is_installed COMMAND false)
  return()
endif()

add_library(unit_fixture STATIC fixture.c)
target_link_libraries(unit_fixture PUBLIC gpuquota_common ${GPUQUOTA_CMOCKA})

file(GLOB sources CONFIGURE_DEPENDS test_*.c)
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE unit_fixture gpuquota_modules)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endforeach()
target_link_options(test_request PRIVATE LINKER:--wrap=driver_release)
target_link_options(test_gpu_lookup PRIVATE
  LINKER:--wrap=runtime_hierarchy,--wrap=rm_gpu_identity,--wrap=rm_gpu_memory,--wrap=rm_nvml_index)
target_compile_definitions(test_ledger_file PRIVATE FORMAT_1_FIXTURE="${CMAKE_CURRENT_SOURCE_DIR}/format_1.hex")
target_sources(test_pacing PRIVATE virtual_gpu.c)
target_link_options(test_pacing PRIVATE LINKER:--wrap=clock_gettime,--wrap=nanosleep,--wrap=pthread_create,--wrap=getenv
  LINKER:--wrap=clock_namespace_offset
  LINKER:--wrap=cuda,--wrap=cuda_current_gpu,--wrap=runtime_hierarchy,--wrap=runtime_account_for_gpu)
