# Finds NVIDIA's headers and the Python that runs the generator.
find_path(CUDA_INCLUDE_DIR cudaTypedefs.h HINTS /usr/local/cuda/include REQUIRED)
find_path(NVML_INCLUDE_DIR nvml.h HINTS ${CUDA_INCLUDE_DIR} ${CMAKE_SOURCE_DIR}/.deps/nvidia/cu13/include REQUIRED)
find_program(PYTHON python3 REQUIRED)
