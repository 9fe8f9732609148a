add_library(gputrace SHARED record.c)
target_link_libraries(gputrace PRIVATE ${CMAKE_DL_LIBS})
