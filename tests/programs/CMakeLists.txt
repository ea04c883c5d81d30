# Programs that use CUDA. They link with the simulator only for its soname and have no run path:
# LD_LIBRARY_PATH picks the driver, the simulator or culvert's client.
set(CMAKE_SKIP_BUILD_RPATH ON)

# Most cases are compiled as one unit: nvcc spends its time on the headers.
set(case_files actors captures cases coherence contexts copies devices errors flags graphs
    host_functions large_memory launches loading managed memory ordering own_pages processes
    mappings_on_host pools_on_host registered reuse variables virtual_memory waits)
list(TRANSFORM case_files REPLACE ".+" "${CMAKE_CURRENT_SOURCE_DIR}/\\0.cu")
list(JOIN case_files "\"\n#include \"" includes)
file(CONFIGURE OUTPUT all_cases.cu CONTENT "#include \"${includes}\"\n")

set(compile ${NVCC} ${NVCC_OPTIONS} -arch=sm_75 -std=c++17 -O1 -c)
add_custom_command(OUTPUT lone_kernel.cubin
  COMMAND ${NVCC} -arch=sm_90 -cubin ${CMAKE_CURRENT_SOURCE_DIR}/lone_kernel.cu DEPENDS lone_kernel.cu)
add_custom_command(OUTPUT all_cases.o COMMAND ${compile} all_cases.cu
  DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/all_cases.cu ${case_files} cases.h kernels.cuh kernels_ptx.h
          ../random.h lone_kernel.cubin)
add_custom_command(OUTPUT kernels.o COMMAND ${compile} ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu
  DEPENDS kernels.cu kernels.cuh)
add_custom_command(OUTPUT per_thread.o
  COMMAND ${compile} --default-stream per-thread ${CMAKE_CURRENT_SOURCE_DIR}/per_thread.cu
  DEPENDS per_thread.cu cases.h kernels.cuh)
set(objects all_cases.o kernels.o per_thread.o)

set(link ${NVCC} ${NVCC_OPTIONS} -arch=sm_75 ${objects} -L${SIM_LIB_DIR} -lcuda)
add_custom_command(OUTPUT ${TEST_BIN_DIR}/cases ${TEST_BIN_DIR}/cases-shared
  COMMAND ${link} -o ${TEST_BIN_DIR}/cases
  COMMAND ${link} --cudart shared -Xlinker -rpath=${CUDA_LIBRARY_DIR} -o ${TEST_BIN_DIR}/cases-shared
  DEPENDS ${objects} sim)
add_custom_target(cases-programs DEPENDS ${TEST_BIN_DIR}/cases)

add_custom_command(OUTPUT ${TEST_BIN_DIR}/differential
  COMMAND ${NVCC} ${NVCC_OPTIONS} -x c++ -std=c++17 -O1 --cudart none -L${SIM_LIB_DIR} -lcuda
          ${CMAKE_CURRENT_SOURCE_DIR}/differential.cu -o ${TEST_BIN_DIR}/differential
  DEPENDS differential.cu graph_moves.h stream_moves.h player.h team.h kernels_ptx.h ../random.h sim)
add_custom_target(differential-program DEPENDS ${TEST_BIN_DIR}/differential)

find_program(RUSTC rustc)
add_custom_command(OUTPUT ${TEST_BIN_DIR}/contexts-rust
  COMMAND ${RUSTC} ${CMAKE_CURRENT_SOURCE_DIR}/contexts.rs -L ${SIM_LIB_DIR} -o ${TEST_BIN_DIR}/contexts-rust
  DEPENDS contexts.rs sim)
add_custom_target(rust-program DEPENDS ${TEST_BIN_DIR}/contexts-rust)

# Uncompressed, as the older runtimes' own compilers would leave it.
set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
add_custom_command(OUTPUT ${fatbin}
  COMMAND ${NVCC} -arch=sm_75 --no-compress -fatbin ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu -o ${fatbin}
  DEPENDS kernels.cu kernels.cuh)
add_library(other-runtime OBJECT other_runtime.c)
target_include_directories(other-runtime SYSTEM BEFORE PRIVATE ${TOOLKIT_DIR}/include)
target_compile_definitions(other-runtime PRIVATE FATBIN_PATH="${fatbin}")
set_source_files_properties(other_runtime.c PROPERTIES OBJECT_DEPENDS ${fatbin})
file(GLOB runtimes CONFIGURE_DEPENDS RELATIVE ${DEPS_DIR} ${DEPS_DIR}/cu*/nvidia/*/lib/libcudart.so.*)
foreach(runtime ${runtimes})
  string(REGEX MATCH "^[^/]+" release ${runtime})
  get_filename_component(folder ${DEPS_DIR}/${runtime} DIRECTORY)
  add_executable(runtime-${release})
  target_link_libraries(runtime-${release} other-runtime ${DEPS_DIR}/${runtime})
  target_link_options(runtime-${release} PRIVATE -Wl,-rpath=${folder})
  add_dependencies(test-programs runtime-${release})
endforeach()

add_executable(chain chain.c)
target_link_libraries(chain sim pthread)
add_dependencies(test-programs chain)

add_library(raw-client STATIC raw_client.c)
add_dependencies(raw-client generate-cuda)
target_link_libraries(raw-client protocol)
foreach(kind garbling forging)
  add_executable(${kind}-client ${kind}_client.c)
  target_link_libraries(${kind}-client raw-client)
endforeach()
add_dependencies(test-programs forging-client)

add_dependencies(test-programs cases-programs differential-program garbling-client rust-program)

add_executable(round-trips round_trips.c)
target_include_directories(round-trips PRIVATE ..)
target_link_libraries(round-trips sim pthread)
add_dependencies(test-programs round-trips)

foreach(program downloads steps swapper)
  add_executable(${program} ${program}.c)
  target_link_libraries(${program} sim)
  add_dependencies(test-programs ${program})
endforeach()

add_executable(sleeper sleeper.c)
set(runtime_folder ${DEPS_DIR}/cu12/nvidia/cuda_runtime/lib)
target_link_libraries(sleeper sim pthread ${runtime_folder}/libcudart.so.12)
target_link_options(sleeper PRIVATE -Wl,-rpath=${runtime_folder})
add_dependencies(test-programs sleeper)

add_executable(checked-work checked_work.c)
target_link_libraries(checked-work sim)
add_dependencies(test-programs checked-work)

add_executable(later-launch later_launch.c)
target_link_libraries(later-launch sim)
add_dependencies(test-programs later-launch)

add_executable(quotas quotas.c)
target_link_libraries(quotas cuda-client ${CMAKE_DL_LIBS})
add_dependencies(test-programs quotas)

add_executable(profiled profiled.c)
target_link_libraries(profiled sim cupti-shim pthread)
add_dependencies(test-programs profiled)
