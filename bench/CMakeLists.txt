add_executable(relay relay.c relay_forward.c relay_measure.c relay_sockets.c)
target_link_libraries(relay PRIVATE base)
