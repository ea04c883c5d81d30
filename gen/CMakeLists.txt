file(GLOB inputs CONFIGURE_DEPENDS *.py ${CMAKE_SOURCE_DIR}/api/cuda/*)
list(FILTER inputs EXCLUDE REGEX "/nvml[^/]*$")
set(outputs call_numbers.h call_traits.c symbol_counts.h symbol_table.c client_calls.h client_stubs.c
    client_cached_stubs.c client_codec_stubs.c client_wrappers.c client_entries.S worker_calls.h worker_calls.c handle_kinds.h worker_layers.c coverage.md)
list(TRANSFORM outputs PREPEND ${GENERATED_DIR}/)
add_custom_command(
  OUTPUT ${outputs}
  COMMAND ${PYTHON} -B -m gen.cuda --compiler ${CMAKE_C_COMPILER} --include ${CUDA_INCLUDE_DIR}
          --output ${GENERATED_DIR}
  DEPENDS ${inputs} ${CMAKE_SOURCE_DIR}/src/protocol/private_calls.h
  WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}
  COMMENT "Generating the driver API's marshalling")
add_custom_command(
  OUTPUT ${GENERATED_DIR}/cupti_names.h
  COMMAND ${PYTHON} -B -m gen.cupti --include ${CUPTI_INCLUDE_DIR} --output ${GENERATED_DIR}
  DEPENDS cupti.py ${CUPTI_INCLUDE_DIR}/cupti_version.h
  WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}
  COMMENT "Listing CUPTI's names")
add_custom_target(generate-cuda DEPENDS ${outputs} ${GENERATED_DIR}/cupti_names.h)

add_library(call-traits STATIC ${GENERATED_DIR}/call_traits.c)
add_dependencies(call-traits generate-cuda)

add_custom_target(update-coverage
  COMMAND ${CMAKE_COMMAND} -E copy ${GENERATED_DIR}/coverage.md ${CMAKE_SOURCE_DIR}/docs/coverage.md
  DEPENDS generate-cuda)
