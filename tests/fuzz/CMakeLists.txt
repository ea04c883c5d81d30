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

# The sources of a target, by their whole paths, less those that match.
function(sources_of target except result)
  get_target_property(sources ${target} SOURCES)
  get_target_property(folder ${target} SOURCE_DIR)
  list(FILTER sources EXCLUDE REGEX ${except})
  list(TRANSFORM sources PREPEND ${folder}/ REGEX "^[^/]")
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

fuzzer(image LIBRARIES wire)
fuzzer(link LIBRARIES link)
fuzzer(config LIBRARIES manager WRAP getpwnam)

# A second copy of a source would have clang-tidy read it twice.
if(NOT CULVERT_SANITIZE MATCHES fuzzer)
  add_library(fuzz-sources OBJECT handshake.c parcel_mutator.c parcels.c request.c sandbox.c)
  return()
endif()

fuzzer(handshake SOURCES ${src}/gateway/visitor.c ${src}/worker/environment.c
       LIBRARIES manager tls link WRAP accept4 gateways_route)

sources_of(culvert-worker "^main.c" worker_sources)
get_target_property(worker_libraries culvert-worker LINK_LIBRARIES)
fuzzer(request SOURCES ${worker_sources} LIBRARIES ${worker_libraries} WRAP file_take)
add_dependencies(fuzz-request generate-cuda)

sources_of(bridge "^(early|near|sentries)" far_sources)
add_library(sandboxed-bridge OBJECT ${far_sources} ${src}/base/handle_map.c ${src}/base/range_index.c
            ${src}/coherence/publisher.c)
target_compile_options(sandboxed-bridge PRIVATE -include ${CMAKE_CURRENT_SOURCE_DIR}/sandbox.h)
fuzzer(parcels SOURCES parcel_mutator.c sandbox.c LIBRARIES sandboxed-bridge coherence access
       WRAP socket_send socket_receive)
