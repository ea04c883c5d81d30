# What only an installation needs.
set(pages man/man1/culvert.1 bash-completion/completions/culvert zsh/site-functions/_culvert
    fish/vendor_completions.d/culvert.fish)
list(TRANSFORM pages PREPEND ${SHARE_DIR}/)
add_custom_command(OUTPUT ${pages}
  COMMAND ${PYTHON} -B -m gen.manual $<TARGET_FILE:culvert> ${SHARE_DIR}
  DEPENDS culvert ../gen/manual.py ../gen/completions.py ../gen/usage.py
  WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}
  COMMENT "Generating the man page and the completions")
add_custom_target(manual ALL DEPENDS ${pages})

function(forwarder library name)
  set(entries ${CMAKE_CURRENT_BINARY_DIR}/${name}.s)
  add_custom_command(OUTPUT ${entries}
    COMMAND ${PYTHON} -B -m gen.forwarder --nm ${CMAKE_NM} $<TARGET_FILE:${library}> ${entries}
    DEPENDS ${library} ../gen/forwarder.py
    WORKING_DIRECTORY ${CMAKE_SOURCE_DIR})
  add_library(${library}-forwarder MODULE wheel/forwarder.c ${entries})
  target_compile_definitions(${library}-forwarder PRIVATE FORWARDED_SONAME="lib${name}.so.1")
  target_link_libraries(${library}-forwarder PRIVATE ${CMAKE_DL_LIBS})
  target_link_options(${library}-forwarder PRIVATE LINKER:-soname,lib${name}.so.1,-z,nodelete)
  set_target_properties(${library}-forwarder PROPERTIES OUTPUT_NAME ${name})
endfunction()
forwarder(cuda-client cuda)
forwarder(nvml-client nvidia-ml)
