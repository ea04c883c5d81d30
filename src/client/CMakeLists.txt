add_library(cuda-client SHARED
  address_space.c allocations.c batch.c batch_copies.c box_copies.c call.c callbacks.c connection.c
  contexts.c copies.c devices.c remote.c remote_copies.c events.c functions.c graph_nodes.c
  graphs.c images.c initialisation.c jit.c kept.c channels.c launches.c managed.c memo.c memory.c
  mirrors.c modules.c occupancy.c order.c pinned.c pinned_limits.c pointers.c prefetch.c
  primary_contexts.c registered.c shadows.c staging.c state.c stats.c streams.c fences.c
  virtual_memory.c ${GENERATED_DIR}/client_calls.c ${GENERATED_DIR}/client_entries.S)
add_dependencies(cuda-client generate-cuda)
target_link_libraries(cuda-client PRIVATE call-traits mirror tables wire)
# It is never unloaded: exit handlers and thread destructors call it to the last.
target_link_options(cuda-client PRIVATE -Wl,-Bsymbolic,-z,nodelete,-z,now)
if(NOT CULVERT_SANITIZE)
  target_link_options(cuda-client PRIVATE -Wl,-z,defs)
  # A queued call crosses a dozen small functions in as many files.
  set_target_properties(cuda-client PROPERTIES INTERPROCEDURAL_OPTIMIZATION ON)
  target_compile_options(cuda-client PRIVATE -fno-plt)
endif()
set_target_properties(cuda-client PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CLIENT_LIB_DIR})
