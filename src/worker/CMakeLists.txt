add_executable(culvert-worker
  address_space.c batch.c callbacks.c contexts.c copies.c devices.c driver.c environment.c files.c
  functions.c graphs.c guard.c guard_copies.c guard_exports.c guard_graphs.c guard_handles.c
  guard_launches.c guard_spans.c host_memory.c jit.c channels.c launches.c main.c memory.c modules.c output.c
  quota_code.c quota_contexts.c quota_graphs.c quota_ledger.c quota_memory.c quota_meter.c
  quota_pools.c quota_sizes.c quota_virtual_memory.c status.c streams.c suspension.c
  suspension_gate.c suspension_nvml.c suspension_obstacles.c suspension_releases.c
  suspension_room.c suspension_ties.c turns.c turns_calls.c turns_pace.c turns_work.c variables.c
  ${GENERATED_DIR}/guard_calls.c ${GENERATED_DIR}/worker_calls.c)
target_link_libraries(culvert-worker nvml-reader)
add_dependencies(culvert-worker generate-cuda)
target_link_libraries(culvert-worker call-traits confine coherence wire ${CMAKE_DL_LIBS} pthread)
set_target_properties(culvert-worker PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${LIBEXEC_DIR})
