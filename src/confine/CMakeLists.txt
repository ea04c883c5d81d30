# Linked statically where it can be, so that a server needs no further library.
find_library(SECCOMP_LIBRARY NAMES libseccomp.a seccomp REQUIRED)

add_library(confine-support STATIC support.c)
target_link_libraries(confine-support PUBLIC base)

add_library(confine STATIC confine.c denials.c devices.c environment.c identity.c paths.c
            shared_memory.c system_calls.c)
target_link_libraries(confine PUBLIC confine-support ${SECCOMP_LIBRARY} ${CMAKE_DL_LIBS})
# The driver must find these in place of libc's.
foreach(symbol shm_open shm_unlink pthread_sigmask sigprocmask)
  target_link_options(confine INTERFACE LINKER:--export-dynamic-symbol=${symbol})
endforeach()
