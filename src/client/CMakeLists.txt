file(GLOB sources CONFIGURE_DEPENDS api/*.c hostmem/*.c rpc/*.c state/*.c)
set(generated client_stubs.c client_cached_stubs.c client_codec_stubs.c client_wrappers.c
  client_entries.S)
list(TRANSFORM generated PREPEND ${GENERATED_DIR}/)
add_library(cuda-client SHARED ${sources} ${generated})
add_dependencies(cuda-client generate-cuda)
target_link_libraries(cuda-client PRIVATE call-traits coherence tables wire)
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
