add_executable(unit-tests address.c beacon.c changes.c connection.c handle_map.c image_size.c channel.c log.c message.c publisher.c range_index.c
               settings.c unit.c)
target_link_libraries(unit-tests coherence wire)
add_dependencies(test-programs unit-tests)
target_sources(unit-tests PRIVATE turns.c ../../src/manager/turns_policy.c ../../src/worker/turns_pace.c)
