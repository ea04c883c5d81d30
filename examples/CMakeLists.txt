add_custom_command(OUTPUT saxpy
  COMMAND ${NVCC} ${NVCC_OPTIONS} ${CMAKE_CURRENT_SOURCE_DIR}/saxpy.cu -o saxpy
  DEPENDS saxpy.cu)
add_custom_target(examples DEPENDS saxpy)

if(TARGET mem)
  # It links with the simulator only for its soname: LD_LIBRARY_PATH picks the driver.
  add_executable(mem-example mem.c)
  target_link_libraries(mem-example mem-static sim)
  set_target_properties(mem-example PROPERTIES
    SKIP_BUILD_RPATH ON OUTPUT_NAME mem RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  add_dependencies(examples mem-example)
endif()
