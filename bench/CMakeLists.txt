# The benchmarks' workers. They load the driver at run time, so they build without a CUDA toolkit.
foreach(worker overhead_worker scale_worker share_worker)
  add_executable(${worker} ${worker}.c worker.c)
  target_link_libraries(${worker} PRIVATE ${CMAKE_DL_LIBS})
endforeach()
