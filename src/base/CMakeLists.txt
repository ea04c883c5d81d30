add_library(base STATIC cgroup.c cores.c handle_map.c log.c maps.c range_index.c settings.c thread.c
            config.c descriptors.c job.c pid_namespace.c problem.c process_name.c quantities.c text_file.c)
target_link_libraries(base PUBLIC pthread)

# Only the `culvert` command calls this, and so only that takes the archive in.
target_sources(base PRIVATE ava_config.c)
find_library(LIBCONFIG_LIBRARY libconfig.a)
find_path(LIBCONFIG_INCLUDE_DIR libconfig.h)
if(LIBCONFIG_LIBRARY AND LIBCONFIG_INCLUDE_DIR)
  set_source_files_properties(ava_config.c PROPERTIES COMPILE_DEFINITIONS HAVE_LIBCONFIG)
  target_include_directories(base SYSTEM PRIVATE ${LIBCONFIG_INCLUDE_DIR})
  target_link_libraries(base PRIVATE ${LIBCONFIG_LIBRARY})
else()
  message(WARNING "libconfig.a was not found, so `culvert run --config` will not work")
endif()
