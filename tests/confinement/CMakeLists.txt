# The simulator, with a cuInit that reports what its worker can do.
add_library(confinement-probe MODULE probe.c)
target_link_libraries(confinement-probe PRIVATE ${CMAKE_DL_LIBS} -Wl,--no-as-needed sim)
target_compile_options(confinement-probe PRIVATE -Wno-unused-parameter)

add_library(lesser-kernel MODULE lesser_kernel.c)
add_library(other-meminfo MODULE other_meminfo.c)
add_library(slow-manager MODULE slow_manager.c)

set_target_properties(confinement-probe lesser-kernel other-meminfo slow-manager PROPERTIES
                      LIBRARY_OUTPUT_DIRECTORY ${TEST_BIN_DIR} BUILD_RPATH_USE_ORIGIN ON)
add_dependencies(test-programs confinement-probe lesser-kernel other-meminfo slow-manager)
