add_executable(culvert-worker address_space.c batch.c callbacks.c contexts.c copies.c devices.c driver.c
               environment.c files.c functions.c graphs.c jit.c lanes.c launches.c main.c memory.c
               modules.c output.c status.c streams.c variables.c ${GENERATED_DIR}/worker_calls.c)
target_sources(culvert-worker PRIVATE suspension.c suspension_gate.c suspension_obstacles.c
               suspension_nvml.c suspension_releases.c suspension_room.c suspension_ties.c)
target_sources(culvert-worker PRIVATE guard.c guard_copies.c guard_exports.c guard_graphs.c
               guard_handles.c guard_launches.c guard_spans.c ${GENERATED_DIR}/guard_calls.c)
target_sources(culvert-worker PRIVATE turns.c turns_calls.c turns_pace.c turns_work.c)
target_sources(culvert-worker PRIVATE quota_code.c quota_contexts.c quota_graphs.c quota_ledger.c
               quota_memory.c quota_meter.c quota_pools.c quota_sizes.c quota_virtual_memory.c)
target_link_libraries(culvert-worker nvml-reader)
add_dependencies(culvert-worker generate-cuda)
target_link_libraries(culvert-worker call-traits confine mirror wire ${CMAKE_DL_LIBS} pthread)
set_target_properties(culvert-worker PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${LIBEXEC_DIR})
