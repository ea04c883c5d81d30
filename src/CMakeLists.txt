# A folder is a layer, and a library has all the sources under its folders. layers.txt says who may
# use whom. Outside libraries are linked statically where they can be, so that machines need none.
find_package(OpenSSL 3 REQUIRED)
foreach(name lz4 seccomp event_core event_extra jansson)
  string(TOUPPER ${name} upper)
  find_library(${upper}_LIBRARY NAMES lib${name}.a ${name} REQUIRED)
endforeach()
find_path(LZ4_INCLUDE_DIR lz4.h REQUIRED)
include_directories(SYSTEM ${LZ4_INCLUDE_DIR})

# part(TARGET STATIC|SHARED|PROGRAM [SOURCES globs] [GENERATED files] [USES libraries])
function(part target kind)
  cmake_parse_arguments(PARSE_ARGV 2 the "" "" "SOURCES;GENERATED;USES")
  file(GLOB sources CONFIGURE_DEPENDS ${the_SOURCES})
  list(FILTER sources EXCLUDE REGEX "_shim\\.c$")
  list(TRANSFORM the_GENERATED PREPEND ${GENERATED_DIR}/)
  if(kind STREQUAL PROGRAM)
    add_executable(${target} ${sources} ${the_GENERATED})
  else()
    add_library(${target} ${kind} ${sources} ${the_GENERATED})
  endif()
  target_link_libraries(${target} ${the_USES})
  add_dependencies(${target} generate-cuda)
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${LIBEXEC_DIR})
endfunction()

part(base STATIC SOURCES base/*.c)
part(os STATIC SOURCES os/*.c USES base pthread)
part(protocol STATIC SOURCES protocol/*.c USES os ${CMAKE_DL_LIBS})
part(coherence STATIC SOURCES coherence/*.c USES base)
part(tables STATIC SOURCES tables/*.c tables/*.S GENERATED symbol_table.c USES os)
part(sandbox STATIC SOURCES sandbox/*.c USES protocol ${SECCOMP_LIBRARY} ${CMAKE_DL_LIBS})
part(link STATIC SOURCES net/link/*.c USES os ${LZ4_LIBRARY})
part(auth STATIC SOURCES net/auth/*.c USES protocol OpenSSL::SSL OpenSSL::Crypto ${EVENT_CORE_LIBRARY})
part(gateway STATIC SOURCES net/gateway/*/*.c USES auth link coherence sandbox)
part(server STATIC SOURCES server/*.c server/*/*.c
     USES ${EVENT_EXTRA_LIBRARY} auth sandbox nvml-reader)
part(culvert-gateway PROGRAM SOURCES net/gateway/*.c USES gateway)
part(culvert PROGRAM SOURCES cli/*.c cli/*/*.c USES server ${JANSSON_LIBRARY})
part(culvert-worker PROGRAM SOURCES worker/*.c worker/*/*.c worker/*/*/*.c
     GENERATED worker_calls.c worker_layers.c USES nvml-reader call-traits sandbox coherence protocol)
part(cuda-client SHARED SOURCES client/*/*.c USES call-traits coherence tables protocol
     GENERATED client_stubs.c client_cached_stubs.c client_codec_stubs.c client_wrappers.c client_entries.S)
set_target_properties(culvert PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${BIN_DIR})

# A packet uses only the fields that its kind needs, and passing one by value draws a note about GCC 4.4.
target_compile_options(gateway PRIVATE -Wno-missing-field-initializers -Wno-psabi)

# The driver must find these in place of libc's.
set(SANDBOX_EXPORTS shm_open shm_unlink pthread_sigmask sigprocmask)
list(TRANSFORM SANDBOX_EXPORTS PREPEND LINKER:--export-dynamic-symbol=)
target_link_options(culvert-worker PRIVATE ${SANDBOX_EXPORTS})

# It is never unloaded: exit handlers and thread destructors call it to the last.
target_link_options(cuda-client PRIVATE -Wl,-Bsymbolic,-z,nodelete,-z,now)
if(NOT CULVERT_SANITIZE)
  target_link_options(cuda-client PRIVATE -Wl,-z,defs)
  # A queued call crosses a dozen small functions in as many files.
  set_target_properties(cuda-client PROPERTIES INTERPROCEDURAL_OPTIMIZATION ON)
  target_compile_options(cuda-client PRIVATE -fno-plt)
endif()
set_target_properties(cuda-client PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CLIENT_LIB_DIR})

find_library(LIBCONFIG_LIBRARY libconfig.a)
find_path(LIBCONFIG_INCLUDE_DIR libconfig.h)
if(LIBCONFIG_LIBRARY AND LIBCONFIG_INCLUDE_DIR)
  target_compile_definitions(culvert PRIVATE HAVE_LIBCONFIG)
  target_link_libraries(culvert ${LIBCONFIG_LIBRARY})
else()
  message(WARNING "libconfig.a was not found, so `culvert run --config` will not work")
endif()

# These are loaded into every program, so they must not bring a sanitizer's runtime along.
add_library(culvert-devnode MODULE cli/device_node_shim.c)
add_library(cupti-shim SHARED cli/cupti_shim.c)
foreach(shim culvert-devnode cupti-shim)
  target_compile_options(${shim} PRIVATE -fno-sanitize=all)
  target_link_options(${shim} PRIVATE -fno-sanitize=all)
  set_target_properties(${shim} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CLIENT_LIB_DIR})
  add_dependencies(culvert ${shim})
endforeach()

# Programs ask for this version by name. The symbols stay outside it, so they replace CUPTI 12's too.
file(CONFIGURE OUTPUT cupti.map CONTENT "libcupti.so.13 {};\n")
target_link_options(cupti-shim PRIVATE LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/cupti.map,-z,lazy)
target_link_libraries(cupti-shim PRIVATE ${CMAKE_DL_LIBS} -Wl,--push-state,--no-as-needed,-lc,--pop-state)
set_target_properties(cupti-shim PROPERTIES OUTPUT_NAME cupti SUFFIX .so.13)
add_dependencies(cupti-shim generate-cuda)

add_subdirectory(nvml)
