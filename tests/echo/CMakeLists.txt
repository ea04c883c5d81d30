file(GLOB inputs CONFIGURE_DEPENDS ${CMAKE_SOURCE_DIR}/gen/*.py ${CMAKE_SOURCE_DIR}/api/cuda/*.api)
add_custom_command(
  OUTPUT echo_driver.h echo_driver.c echo_caller.c
  COMMAND ${PYTHON} -B -m gen.echo --compiler ${CMAKE_C_COMPILER} --include ${CUDA_INCLUDE_DIR}
          --output ${CMAKE_CURRENT_BINARY_DIR}
  DEPENDS ${inputs} calls.txt
  WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}
  COMMENT "Generating the echo driver and its caller")
add_custom_target(generate-echo DEPENDS echo_driver.h echo_driver.c echo_caller.c)

include_directories(. .. ${CMAKE_CURRENT_BINARY_DIR})
# Each function runs a few times, so optimising would cost more than it saves.
add_compile_options(-O0 -g1 -Wno-unused-parameter)

add_library(echo-driver SHARED driver/callbacks.c driver/contexts.c driver/copies.c driver/files.c
  driver/graphs.c driver/launches.c driver/memory.c driver/modules.c driver/notes.c echo_driver.c)
add_dependencies(echo-driver generate-echo)
target_link_options(echo-driver PRIVATE -Wl,-Bsymbolic)
set_target_properties(echo-driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 C_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

# It has no run path: LD_LIBRARY_PATH picks the echo driver or culvert's client.
add_executable(echo-caller caller/client_state.c caller/copies.c caller/files.c caller/graphs.c
  caller/launches.c caller/main.c caller/memory.c caller/modules.c caller/stale_answers.c
  caller/tap.c caller/trial.c echo_caller.c)
add_dependencies(echo-caller generate-echo)
target_link_libraries(echo-caller cuda-client protocol pthread ${CMAKE_DL_LIBS})
set_target_properties(echo-caller PROPERTIES SKIP_BUILD_RPATH ON)

add_executable(echo-replayer replayer.c)
target_link_libraries(echo-replayer call-traits protocol)

add_custom_target(echo-programs DEPENDS echo-driver echo-caller echo-replayer)
add_dependencies(test-programs echo-programs)
