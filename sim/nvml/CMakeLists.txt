add_library(sim-nvml SHARED devices.c modes.c processes.c readings.c)
target_link_libraries(sim-nvml PRIVATE sim-hardware)
target_link_options(sim-nvml PRIVATE LINKER:-Bsymbolic)
set_target_properties(sim-nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${SIM_LIB_DIR})
