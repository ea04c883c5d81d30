add_library(base STATIC cgroup.c cores.c handle_map.c log.c maps.c range_index.c settings.c thread.c
            config.c descriptors.c job.c pid_namespace.c problem.c process_name.c quantities.c text_file.c)
target_link_libraries(base PUBLIC pthread)
