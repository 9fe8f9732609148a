# With libFuzzer among the sanitizers these are fuzzers. In any other build they replay the corpus, as tests.
foreach(target settings ledger request record)
  add_executable(fuzz_${target} ${target}.c)
  target_link_libraries(fuzz_${target} PRIVATE gpuquota_common)
  if(GPUQUOTA_SANITIZE MATCHES fuzzer)
    target_link_options(fuzz_${target} PRIVATE -fsanitize=fuzzer)
  else()
    target_sources(fuzz_${target} PRIVATE replay.c)
  endif()
  file(GLOB corpus CONFIGURE_DEPENDS corpus/${target}/*)
  add_test(NAME fuzz_${target} COMMAND fuzz_${target} ${corpus})
endforeach()

target_link_options(fuzz_request PRIVATE LINKER:--wrap=driver_release)

# The whole CLI, with its main function under another name.
file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cli/*.c ${PROJECT_SOURCE_DIR}/src/node/*.c)
add_library(fuzz_cli OBJECT ${cli_sources})
target_compile_definitions(fuzz_cli PRIVATE main=cli_main)
target_compile_options(fuzz_cli PRIVATE -Wno-missing-prototypes)
target_link_libraries(fuzz_cli PUBLIC gpuquota_cli_deps)
set_target_properties(fuzz_cli PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_link_libraries(fuzz_ledger PRIVATE fuzz_cli)
target_link_libraries(fuzz_record PRIVATE fuzz_cli)
