add_executable(culvert-gateway
  canvass.c choice.c dial.c doorman.c far.c main.c near.c visitor.c)
target_link_libraries(culvert-gateway PRIVATE bridge link tls)
set_target_properties(culvert-gateway PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${LIBEXEC_DIR})
