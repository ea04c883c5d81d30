add_executable(relay relay.c relay_forward.c relay_measure.c relay_sockets.c)
target_link_libraries(relay PRIVATE os)

# It links with the simulator only for its soname: LD_LIBRARY_PATH picks the driver.
add_executable(share-load share_load.c)
target_link_libraries(share-load PRIVATE sim pthread)
set_target_properties(share-load PROPERTIES SKIP_BUILD_RPATH ON)
