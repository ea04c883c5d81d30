# Nothing here is part of the default target, which needs neither nvcc nor rustc.
add_custom_target(test-programs)
set(TEST_BIN_DIR ${CMAKE_CURRENT_BINARY_DIR})
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${TEST_BIN_DIR})

# NVIDIA's wheels put their libraries where their nvcc does not look.
get_filename_component(CUDA_LIBRARY_DIR ${CUDA_INCLUDE_DIR}/../lib ABSOLUTE)
if(NOT EXISTS ${CUDA_LIBRARY_DIR})
  string(APPEND CUDA_LIBRARY_DIR 64)
endif()
set(NVCC_OPTIONS -L${CUDA_LIBRARY_DIR})
string(REPLACE "," ";" sanitizers "${CULVERT_SANITIZE}")
foreach(sanitizer ${sanitizers})
  list(APPEND NVCC_OPTIONS -Xcompiler=-fsanitize=${sanitizer})
endforeach()

add_subdirectory(unit EXCLUDE_FROM_ALL)
add_subdirectory(programs EXCLUDE_FROM_ALL)
if(TARGET mem)
  add_subdirectory(mem EXCLUDE_FROM_ALL)
endif()
add_subdirectory(echo EXCLUDE_FROM_ALL)
add_subdirectory(${CMAKE_SOURCE_DIR}/examples ${CMAKE_BINARY_DIR}/examples EXCLUDE_FROM_ALL)
add_dependencies(test-programs examples)
