# These link only in the build that `make fuzzers` configures. The others list them for clang-tidy.
add_custom_target(fuzzers)
add_compile_options(-Wno-unused-parameter -Wno-missing-field-initializers)
add_library(fuzz OBJECT fuzz.c)
target_link_options(fuzz INTERFACE -fsanitize=fuzzer)

# fuzzer(NAME [SOURCES ...] [LIBRARIES ...] [WRAP functions that the fuzzer stands in for])
function(fuzzer name)
  cmake_parse_arguments(PARSE_ARGV 1 the "" "" "SOURCES;LIBRARIES;WRAP")
  add_executable(fuzz-${name} ${name}.c ${the_SOURCES})
  target_link_libraries(fuzz-${name} fuzz ${the_LIBRARIES})
  list(TRANSFORM the_WRAP PREPEND LINKER:--wrap=)
  target_link_options(fuzz-${name} PRIVATE ${the_WRAP})
  add_dependencies(fuzzers fuzz-${name})
endfunction()

set(src ${CMAKE_SOURCE_DIR}/src)

# The sources of a target, less those that match.
function(sources_of target except result)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources EXCLUDE REGEX ${except})
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

fuzzer(image LIBRARIES protocol)
fuzzer(link LIBRARIES link)
fuzzer(config LIBRARIES server WRAP getpwnam)

# A second copy of a source would have clang-tidy read it twice.
if(NOT CULVERT_SANITIZE MATCHES fuzzer)
  add_library(fuzz-sources OBJECT handshake.c packet_mutator.c packets.c request.c sandbox.c)
  return()
endif()

fuzzer(handshake SOURCES ${src}/worker/core/environment.c LIBRARIES server gateway
       WRAP accept4 admit gateways_route)

sources_of(culvert-worker "/main.c" worker_sources)
get_target_property(worker_libraries culvert-worker LINK_LIBRARIES)
fuzzer(request SOURCES ${worker_sources} LIBRARIES ${worker_libraries} WRAP file_take)
add_dependencies(fuzz-request generate-cuda)

sources_of(gateway "client_side|start|handshake|joins|token_checker" server_side)
add_library(sandboxed-gateway OBJECT ${server_side} ${src}/base/handle_map.c ${src}/base/range_index.c
            ${src}/coherence/publisher.c)
add_dependencies(sandboxed-gateway generate-cuda)
target_compile_options(sandboxed-gateway PRIVATE -include ${CMAKE_CURRENT_SOURCE_DIR}/sandbox.h)
fuzzer(packets SOURCES packet_mutator.c sandbox.c LIBRARIES sandboxed-gateway coherence auth
       WRAP socket_send socket_receive)
