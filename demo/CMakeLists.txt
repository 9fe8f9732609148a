add_executable(gpuquota-demo workload.c)
target_link_libraries(gpuquota-demo PRIVATE ${CMAKE_DL_LIBS})
