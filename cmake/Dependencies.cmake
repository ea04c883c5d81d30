# Finds NVIDIA's headers and compiler, and the Python that runs the generator. What
# scripts/get-dependencies put in .deps comes first, since it fetches only what the machine lacks.
set(DEPS_DIR ${CMAKE_SOURCE_DIR}/.deps)

find_program(NVCC_ON_PATH nvcc)
get_filename_component(nvcc_folder "${NVCC_ON_PATH}" DIRECTORY)
find_path(CUDA_INCLUDE_DIR cudaTypedefs.h REQUIRED
  HINTS ${DEPS_DIR}/nvidia/cu13 $ENV{CUDA_HOME} ${nvcc_folder}/.. /usr/local/cuda
  PATH_SUFFIXES include)
find_path(NVML_INCLUDE_DIR nvml.h HINTS ${CUDA_INCLUDE_DIR} ${DEPS_DIR}/nvidia/cu13/include REQUIRED)

# Only the examples and the tests need it.
find_program(NVCC nvcc HINTS ${DEPS_DIR}/nvidia/cu13/bin ${CUDA_INCLUDE_DIR}/../bin)

find_program(PYTHON python3 HINTS ${DEPS_DIR}/venv/bin REQUIRED)
