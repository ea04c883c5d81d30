# These link with the simulator only for its soname: LD_LIBRARY_PATH picks the driver.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH $ORIGIN/../lib ${CUDA_LIBRARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${TEST_BIN_DIR})
add_compile_options($<$<COMPILE_LANGUAGE:C>:-Wno-unused-parameter>)
include_directories(${CMAKE_SOURCE_DIR}/include)

add_library(mem-test-support OBJECT support.c exporter.c ../unit/unit.c)
add_library(mem-test-cases OBJECT events.c installation.c ipc.c registrations.c)
target_include_directories(mem-test-cases SYSTEM BEFORE PRIVATE ${TOOLKIT_DIR}/include)

add_executable(mem-tests-static)
target_link_libraries(mem-tests-static mem-test-cases mem-test-support mem-static sim
  ${CUDA_LIBRARY_DIR}/libcudart_static.a stdc++ rt)
add_executable(mem-tests-shared)
target_link_libraries(mem-tests-shared mem-test-cases mem-test-support mem sim
  ${CUDA_LIBRARY_DIR}/libcudart.so.13)
# One binds lazily. The other has its slots filled and sealed at the start.
target_link_options(mem-tests-shared PRIVATE LINKER:-z,relro,-z,now)

add_library(mem-test-plugin MODULE plugin.c)
target_link_libraries(mem-test-plugin sim)
add_library(mem-audit MODULE audit.c)
target_link_libraries(mem-audit mem-test-support mem sim)

add_executable(mem-bench ${CMAKE_SOURCE_DIR}/bench/mem/lookups.c support.c exporter.c)
target_include_directories(mem-bench PRIVATE .)
target_link_libraries(mem-bench os mem sim)

add_executable(mem-patching patching.c prologues.S ../unit/unit.c)
target_link_libraries(mem-patching mem-objects os ${ZYDIS_LIBRARY})

add_library(mem-other-addresses SHARED other_addresses.c $<TARGET_OBJECTS:sim>)
target_link_libraries(mem-other-addresses $<TARGET_PROPERTY:sim,LINK_LIBRARIES>)
# It is also laid out as older linkers did, with the symbols in the segment of the code.
target_link_options(mem-other-addresses PRIVATE
  LINKER:-Bsymbolic,--wrap=symbol_resolve,-z,noseparate-code,--hash-style=sysv)
set_target_properties(mem-other-addresses PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${TEST_BIN_DIR}/other-addresses)

add_custom_target(mem-test-programs DEPENDS mem-tests-static mem-tests-shared mem-test-plugin
  mem-audit mem-bench mem-patching mem-other-addresses mem-example)
add_dependencies(test-programs mem-test-programs)
