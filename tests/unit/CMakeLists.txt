add_executable(unit-tests address.c futex_counter.c changes.c connection.c handle_map.c image_size.c channel.c log.c message.c publisher.c range_index.c
               settings.c tls.c unit.c)
target_link_libraries(unit-tests auth coherence protocol)
add_dependencies(test-programs unit-tests)
target_sources(unit-tests PRIVATE timeslice.c ../../src/server/sharing/timeslice_policy.c ../../src/worker/policy/timeslice/pace.c
               ../../src/worker/policy/timeslice/load.c)
