cmake_minimum_required(VERSION 3.22)
project(culvert VERSION 0.1.0 LANGUAGES C ASM)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()

include(cmake/Dependencies.cmake)

set(CULVERT_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined")
if(CULVERT_SANITIZE)
  add_compile_options(-fsanitize=${CULVERT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${CULVERT_SANITIZE})
  add_compile_options(-UNDEBUG) # assertions are on in the builds that only tests use
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow;-Werror=implicit-function-declaration>")
add_compile_definitions(_GNU_SOURCE CULVERT_VERSION="${PROJECT_VERSION}")

# The build tree has the layout of an installation, so the programs find each other in both.
set(BIN_DIR ${CMAKE_BINARY_DIR}/bin)
set(CLIENT_LIB_DIR ${CMAKE_BINARY_DIR}/lib/culvert)
set(SIM_LIB_DIR ${CMAKE_BINARY_DIR}/lib/culvert-sim)
set(LIBEXEC_DIR ${CMAKE_BINARY_DIR}/libexec/culvert)
set(SHARE_DIR ${CMAKE_BINARY_DIR}/share)
set(GENERATED_DIR ${CMAKE_BINARY_DIR}/generated)

include_directories(src ${GENERATED_DIR})
include_directories(SYSTEM ${CUDA_INCLUDE_DIR} ${NVML_INCLUDE_DIR} ${CUPTI_INCLUDE_DIR})

set(parts gen src sim)
if(NOT SKBUILD OR CULVERT_RELEASE_DEPS)
  list(APPEND parts src/mem)
endif()
if(NOT SKBUILD AND NOT CULVERT_RELEASE_DEPS)
  list(APPEND parts bench tests)
endif()
if(NOT CULVERT_SANITIZE)
  list(APPEND parts packaging)
endif()
foreach(part ${parts})
  add_subdirectory(${part})
endforeach()

if(TARGET mem AND NOT CULVERT_SANITIZE AND NOT CULVERT_RELEASE_DEPS)
  add_custom_command(OUTPUT layers-checked COMMAND ${CMAKE_SOURCE_DIR}/scripts/check-layers ${CMAKE_BINARY_DIR}
    COMMAND ${CMAKE_COMMAND} -E touch layers-checked
    DEPENDS src/layers.txt culvert culvert-gateway culvert-worker culvert-nvml-worker cuda-client nvml-client mem)
  add_custom_target(layers ALL DEPENDS layers-checked)
endif()

include(cmake/Install.cmake)
