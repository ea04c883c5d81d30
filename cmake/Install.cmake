# What an installation holds, by component. The programs find each other by these relative paths, so
# they are not GNUInstallDirs', and the drivers' names stay out of every folder that the loader searches.

install(TARGETS culvert DESTINATION bin COMPONENT client)
install(TARGETS cuda-client nvml-client culvert-devnode DESTINATION lib/culvert COMPONENT client)
install(TARGETS culvert-gateway DESTINATION libexec/culvert COMPONENT client)

install(TARGETS culvert-worker culvert-nvml-worker DESTINATION libexec/culvert COMPONENT server)
install(TARGETS sim sim-nvml LIBRARY DESTINATION lib/culvert-sim COMPONENT server NAMELINK_SKIP)

if(TARGET mem)
  install(TARGETS mem mem-static DESTINATION lib COMPONENT mem)
  install(FILES include/culvert/mem.h DESTINATION include/culvert COMPONENT mem)
  install(FILES ${CMAKE_BINARY_DIR}/lib/pkgconfig/culvert-mem.pc DESTINATION lib/pkgconfig COMPONENT mem)
endif()
