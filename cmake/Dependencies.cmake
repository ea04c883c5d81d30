# Finds NVIDIA's headers and compiler, and the Python that runs the generator. What pip or
# scripts/get-dependencies fetched comes first, since the machine's may be of another release.
set(DEPS_DIR ${CMAKE_SOURCE_DIR}/.deps)

file(READ ${CMAKE_SOURCE_DIR}/pyproject.toml project_file)
string(REGEX MATCH "nvidia-cuda-runtime==([0-9]+)\\.([0-9]+)" pinned "${project_file}")
set(cuda_release ${CMAKE_MATCH_1}.${CMAKE_MATCH_2})
math(EXPR cuda_version "${CMAKE_MATCH_1} * 1000 + ${CMAKE_MATCH_2} * 10")

function(forget_headers_of_another_release)
  if(EXISTS "${CUDA_INCLUDE_DIR}/cuda.h")
    file(STRINGS ${CUDA_INCLUDE_DIR}/cuda.h matches REGEX "^#define CUDA_VERSION ${cuda_version}$")
  endif()
  if(NOT matches)
    unset(CUDA_INCLUDE_DIR CACHE)
    unset(NVML_INCLUDE_DIR CACHE)
    unset(CUPTI_INCLUDE_DIR CACHE)
  endif()
endfunction()

forget_headers_of_another_release()
find_path(CUDA_INCLUDE_DIR cudaTypedefs.h NO_CMAKE_FIND_ROOT_PATH
  HINTS ${DEPS_DIR}/headers $ENV{CUDA_HOME} /usr/local/cuda PATH_SUFFIXES nvidia/cu13/include include)
forget_headers_of_another_release()
if(NOT CUDA_INCLUDE_DIR)
  message(FATAL_ERROR "culvert needs the headers of CUDA ${cuda_release}. Build it with `make`, which "
    "fetches them, or name their folder in CUDA_INCLUDE_DIR.")
endif()
find_path(NVML_INCLUDE_DIR nvml.h REQUIRED NO_CMAKE_FIND_ROOT_PATH HINTS ${CUDA_INCLUDE_DIR})
find_path(CUPTI_INCLUDE_DIR cupti_activity.h REQUIRED NO_CMAKE_FIND_ROOT_PATH
  HINTS ${CUDA_INCLUDE_DIR} ${CUDA_INCLUDE_DIR}/../extras/CUPTI/include)

# Only the examples and the tests need it.
find_program(NVCC nvcc HINTS ${DEPS_DIR}/nvidia/cu13/bin $ENV{CUDA_HOME}/bin PATHS /usr/local/cuda/bin)

if(SKBUILD)
  set(PYTHON ${Python_EXECUTABLE} CACHE FILEPATH "The Python for which pip has fetched pycparser")
endif()
find_program(PYTHON python3 HINTS ${DEPS_DIR}/venv/bin REQUIRED)

# pip cannot fetch the system's libraries, so all that are missing are named at once.
function(expect_header header debian fedora)
  find_path(folder ${header} NO_CACHE)
  if(NOT folder)
    set(missing_debian "${missing_debian} ${debian}" PARENT_SCOPE)
    set(missing_fedora "${missing_fedora} ${fedora}" PARENT_SCOPE)
  endif()
endfunction()
expect_header(openssl/core_names.h libssl-dev openssl-devel) # new in version 3
expect_header(lz4.h liblz4-dev lz4-devel)
expect_header(seccomp.h libseccomp-dev libseccomp-devel)
expect_header(event2/http.h libevent-dev libevent-devel)
expect_header(jansson.h libjansson-dev jansson-devel)
if(missing_debian)
  message(FATAL_ERROR "culvert needs libraries that this machine lacks. Install them, and try again:\n"
    "  Debian 12, Ubuntu 22.04 or later: sudo apt-get install${missing_debian}\n"
    "  Fedora, RHEL 9 or later:          sudo dnf install${missing_fedora}\n"
    "On an older system, use a release: see docs/install.md.")
endif()
