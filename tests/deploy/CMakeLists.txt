# It stands for other people's programs, so it is never built with sanitizers.
set_property(DIRECTORY PROPERTY LINK_OPTIONS "")
add_compile_options(-fno-sanitize=all)
add_executable(fill-gpu fill_gpu.c)
target_link_libraries(fill-gpu PRIVATE ${CMAKE_DL_LIBS})
