# What the simulated driver and the simulated NVML agree on.
add_library(sim-hardware STATIC hardware.c ledger.c)
target_include_directories(sim-hardware PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(sim-hardware PUBLIC os ${CMAKE_DL_LIBS})

add_library(sim SHARED
  allocation.c array.c call.c capture.c checkpoint.c context.c copy.c device.c event.c fill.c function.c graph.c
  host_memory.c ipc.c launch.c log.c lookup.c memory.c module.c object.c occupancy.c per_thread.S pointer.c pool.c
  queue.c stream.c stream_work.c tensor_map.c twins.c virtual_memory.c)
target_compile_definitions(sim PRIVATE __CUDA_API_VERSION_INTERNAL)
# The entry points keep the parameters of cuda.h, needed or not.
target_compile_options(sim PRIVATE $<$<COMPILE_LANGUAGE:C>:-Wno-unused-parameter>)
target_link_libraries(sim PRIVATE sim-hardware tables ${CMAKE_DL_LIBS})
target_link_options(sim PRIVATE -Wl,-Bsymbolic -Wl,-z,nodelete)
set_target_properties(sim PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${SIM_LIB_DIR})

add_library(sim-cupti SHARED cupti.c)
target_compile_definitions(sim-cupti PRIVATE __CUDA_API_VERSION_INTERNAL CUDA_ENABLE_DEPRECATED)
target_compile_options(sim-cupti PRIVATE -Wno-unused-parameter)
target_link_libraries(sim-cupti PRIVATE sim)
set_target_properties(sim-cupti PROPERTIES OUTPUT_NAME cupti SUFFIX .so.13 SKIP_BUILD_RPATH ON
  LIBRARY_OUTPUT_DIRECTORY ${SIM_LIB_DIR})

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/nvml/CMakeLists.txt)
  add_subdirectory(nvml)
endif()
