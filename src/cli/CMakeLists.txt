add_executable(culvert
  act.c asking.c ava.c bench.c cdi.c cdi_cache.c cdi_hook.c cdi_json.c cdi_root.c cdi_spec.c
  child.c doctor.c doctor_host.c doctor_link.c findings.c gpu.c listing.c local_driver.c main.c
  measures.c options.c print.c private_server.c program_environment.c ps.c run.c serve.c table.c
  target.c token.c top.c)
target_link_libraries(culvert PRIVATE manager ${CMAKE_DL_LIBS})
set_target_properties(culvert PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${BIN_DIR})

# It is loaded into every program, so it must not bring a sanitizer's runtime along.
add_library(culvert-devnode MODULE device_node_shim.c)
target_compile_options(culvert-devnode PRIVATE -fno-sanitize=all)
target_link_options(culvert-devnode PRIVATE -fno-sanitize=all)
set_target_properties(culvert-devnode PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CLIENT_LIB_DIR})
add_dependencies(culvert culvert-devnode)
