add_custom_command(OUTPUT saxpy
  COMMAND ${NVCC} ${NVCC_OPTIONS} ${CMAKE_CURRENT_SOURCE_DIR}/saxpy.cu -o saxpy
  DEPENDS saxpy.cu)
add_custom_target(examples DEPENDS saxpy)
