# Checks the ledger's protocol with spin, and that the check fails when any one safeguard is taken away.
if(GPUQUOTA_SANITIZE)
  return() # the model has none of the product's code
endif()
find_program(GPUQUOTA_SPIN spin)
if(NOT GPUQUOTA_SPIN)
  add_test(NAME spin_is_installed COMMAND false)
  return()
endif()

# A search ends at its first error, or when it has covered every state.
function(model name expected)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${name})
  set(model ${CMAKE_CURRENT_SOURCE_DIR}/ledger.pml)
  file(MAKE_DIRECTORY ${folder})
  add_custom_command(OUTPUT ${folder}/pan.c COMMAND ${GPUQUOTA_SPIN} ${ARGN} -a ${model}
    DEPENDS ${model} WORKING_DIRECTORY ${folder} VERBATIM)
  add_executable(model_${name} ${folder}/pan.c)
  target_compile_options(model_${name} PRIVATE -O1 -g0 -w -DSAFETY)
  set_target_properties(model_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_test(NAME model_${name} COMMAND model_${name} -n -m100000 -w22 WORKING_DIRECTORY ${folder})
  set_tests_properties(model_${name} PROPERTIES
    PASS_REGULAR_EXPRESSION "${expected}" FAIL_REGULAR_EXPRESSION "too small|out of memory")
endfunction()

foreach(limit 1 2)
  model(holds_at_limit_${limit} "errors: 0" -DLIMIT=${limit})
  set_property(TEST model_holds_at_limit_${limit} APPEND PROPERTY FAIL_REGULAR_EXPRESSION "not completed")
endforeach()

set(fails "assertion violated.*errors: 1")
model(needs_versions "${fails}" -DLIMIT=2 -DBREAK_VERSIONS)
model(needs_buffers "${fails}" -DLIMIT=2 -DBREAK_BUFFERS)
model(needs_validation "${fails}" -DLIMIT=2 -DBREAK_VALIDATION)
model(needs_generations "${fails}" -DLIMIT=1 -DBREAK_GENERATIONS)
