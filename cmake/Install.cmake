# What an installation holds, by component. The programs find each other by these relative paths, so
# they are not GNUInstallDirs', and the drivers' names stay out of every folder that the loader searches.

# A release links OpenSSL, LZ4 and libconfig in. conda-forge has these other libraries only as shared ones.
if(CULVERT_RELEASE_DEPS)
  set_target_properties(culvert PROPERTIES INSTALL_RPATH $ORIGIN/../lib/culvert-bundled)
  set_target_properties(culvert-gateway culvert-worker culvert-nvml-worker PROPERTIES
    INSTALL_RPATH $ORIGIN/../../lib/culvert-bundled)
endif()

function(install_bundled component root soname)
  file(REAL_PATH ${CULVERT_RELEASE_DEPS}/libraries/lib/${soname} library)
  install(FILES ${library} RENAME ${soname} DESTINATION ${root}lib/culvert-bundled COMPONENT ${component})
endfunction()

function(install_client component root bin)
  set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME ${component})
  install(TARGETS culvert DESTINATION ${bin})
  install(TARGETS cuda-client nvml-client culvert-devnode cupti-shim LIBRARY DESTINATION ${root}lib/culvert NAMELINK_SKIP)
  install(TARGETS culvert-gateway DESTINATION ${root}libexec/culvert)
  install(DIRECTORY ${SHARE_DIR}/ DESTINATION ${root}share)
  install(FILES README.md DESTINATION ${root}share/doc/culvert)
  install(DIRECTORY docs DESTINATION ${root}share/doc/culvert)
  install(FILES LICENSE DESTINATION ${root}share/doc/culvert)
  if(CULVERT_RELEASE_DEPS)
    install_bundled(${component} "${root}" libevent_core-2.1.so.7)
    install_bundled(${component} "${root}" libevent_extra-2.1.so.7)
    install_bundled(${component} "${root}" libjansson.so.4)
    install_bundled(${component} "${root}" libseccomp.so.2)
    install(DIRECTORY ${CULVERT_RELEASE_DEPS}/licences DESTINATION ${root}share/doc/culvert)
  endif()
endfunction()

function(install_server component root)
  set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME ${component})
  install(TARGETS culvert-worker culvert-nvml-worker DESTINATION ${root}libexec/culvert)
  install(TARGETS sim sim-nvml sim-cupti LIBRARY DESTINATION ${root}lib/culvert-sim NAMELINK_SKIP)
endfunction()

install_client(client "" bin)
install(TARGETS cuda-client nvml-client LIBRARY DESTINATION lib/culvert COMPONENT client NAMELINK_ONLY)

install_server(server "")
install(FILES packaging/systemd/culvert.service DESTINATION lib/systemd/system COMPONENT server)
install(FILES packaging/systemd/sysusers.conf RENAME culvert.conf DESTINATION lib/sysusers.d COMPONENT server)

if(TARGET mem)
  install(TARGETS mem mem-static DESTINATION lib COMPONENT mem)
  install(FILES include/culvert/mem.h DESTINATION include/culvert COMPONENT mem)
  install(FILES ${CMAKE_BINARY_DIR}/lib/pkgconfig/culvert-mem.pc DESTINATION lib/pkgconfig COMPONENT mem)
  install(FILES examples/mem.c DESTINATION share/doc/libculvert-mem-dev/examples COMPONENT mem)
  if(CULVERT_RELEASE_DEPS)
    set_target_properties(mem PROPERTIES INSTALL_RPATH $ORIGIN/culvert-bundled)
    file(GLOB zydis RELATIVE ${CULVERT_RELEASE_DEPS}/libraries/lib ${CULVERT_RELEASE_DEPS}/libraries/lib/libZydis.so.4.?)
    install_bundled(mem "" ${zydis})
    install(FILES ${CULVERT_RELEASE_DEPS}/zydis.txt DESTINATION share/doc/libculvert-mem COMPONENT mem)
  endif()
endif()

if(SKBUILD)
  install_client(wheel ${SKBUILD_DATA_DIR}/ ${SKBUILD_SCRIPTS_DIR})
  install_server(wheel ${SKBUILD_DATA_DIR}/)
  install(TARGETS cuda-client-forwarder nvml-client-forwarder
    DESTINATION ${SKBUILD_DATA_DIR}/lib/culvert COMPONENT wheel)
endif()
