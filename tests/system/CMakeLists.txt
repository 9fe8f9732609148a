# Programs that stand for other people's. Like those, they are built without this build's sanitizers, and
# without optimisation, which could hide a hook that changes who its caller is.
set_property(DIRECTORY PROPERTY LINK_OPTIONS "")
add_compile_options(-fno-sanitize=all -O0)
link_libraries(${CMAKE_DL_LIBS})

add_executable(static programs/empty.c)
target_link_options(static PRIVATE -static)

add_library(neighbour SHARED programs/neighbour.c)
add_library(replay_driver SHARED programs/replay_driver.c)
add_library(relay SHARED programs/relay.c)

foreach(entry cuInit nvmlInit_v2)
  add_library(broken_${entry} SHARED programs/broken_driver.c)
  target_compile_definitions(broken_${entry} PRIVATE ENTRY=${entry})
endforeach()

add_library(lookalikes SHARED programs/lookalikes.c)
set_target_properties(lookalikes PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/private)
add_executable(lookups programs/lookups.c)
set_target_properties(lookups PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN/private")

add_library(plugin_by_dlsym SHARED programs/take_memory.c programs/runtime.c)
add_library(plugin SHARED programs/take_memory.c)
add_library(plugin_bound_now SHARED programs/take_memory.c)
target_link_options(plugin_bound_now PRIVATE LINKER:-z,now,-z,relro)
add_executable(linked programs/take_memory.c)
add_executable(linked_with_asan programs/take_memory.c)
target_compile_options(linked_with_asan PRIVATE -fsanitize=address)
target_link_options(linked_with_asan PRIVATE -fsanitize=address)
foreach(user plugin plugin_bound_now linked linked_with_asan)
  target_link_libraries(${user} PRIVATE gpusim-cuda)
endforeach()

add_executable(racing_lookups programs/racing_lookups.c)
set_target_properties(racing_lookups PROPERTIES ENABLE_EXPORTS ON)
target_link_libraries(racing_lookups PRIVATE pthread)
