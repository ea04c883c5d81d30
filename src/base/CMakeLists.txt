add_library(base STATIC cgroup.c cores.c handle_map.c log.c maps.c range_index.c settings.c thread.c)
target_link_libraries(base PUBLIC pthread)
