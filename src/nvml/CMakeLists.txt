file(GLOB inputs CONFIGURE_DEPENDS ${CMAKE_SOURCE_DIR}/gen/*.py ${CMAKE_SOURCE_DIR}/api/nvml/*.api)
set(generated ${GENERATED_DIR}/nvml)
set(outputs client_calls.h client_calls.c unknown_slots.h worker_calls.h worker_calls.c)
list(TRANSFORM outputs PREPEND ${generated}/)
add_custom_command(
  OUTPUT ${outputs}
  COMMAND ${PYTHON} -B -m gen.nvml --compiler ${CMAKE_C_COMPILER} --include ${NVML_INCLUDE_DIR}
          --output ${generated}
  DEPENDS ${inputs} private_calls.h
  WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}
  COMMENT "Generating NVML's marshalling")
add_custom_target(generate-nvml DEPENDS ${outputs})

add_library(nvml-client SHARED ${generated}/client_calls.c client/codecs.c client/connection.c
            client/events.c client/old_versions.c client/processes.c client/smi_table.c
            client/system.c client/topology.c)
target_link_libraries(nvml-client PRIVATE protocol)
# Its fork handlers and its connection outlive a dlclose.
target_link_options(nvml-client PRIVATE LINKER:-Bsymbolic LINKER:-z,nodelete)
set_target_properties(nvml-client PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${CLIENT_LIB_DIR})

add_executable(culvert-nvml-worker ${generated}/worker_calls.c worker/codecs.c worker/devices.c
               worker/driver.c worker/events.c worker/handles.c worker/main.c worker/memory.c worker/mig.c
               worker/pids.c worker/processes.c worker/smi_table.c)
target_link_libraries(culvert-nvml-worker PRIVATE sandbox protocol)
target_compile_options(culvert-nvml-worker PRIVATE -Wno-deprecated-declarations) # programs still call them
target_link_options(culvert-nvml-worker PRIVATE ${SANDBOX_EXPORTS})
set_target_properties(culvert-nvml-worker PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${LIBEXEC_DIR})

add_dependencies(nvml-client generate-nvml)
add_dependencies(culvert-nvml-worker generate-nvml)

add_library(nvml-reader STATIC reader.c)
target_link_libraries(nvml-reader PUBLIC ${CMAKE_DL_LIBS})
