# A toolchain file: the machine's gcc, with glibc 2.28 and the libraries that
# `scripts/get-dependencies release` takes from conda-forge.
set(CULVERT_RELEASE_DEPS ${CMAKE_CURRENT_LIST_DIR}/../.deps/release)
cmake_path(NORMAL_PATH CULVERT_RELEASE_DEPS)

set(CMAKE_SYSROOT ${CULVERT_RELEASE_DEPS}/libraries/x86_64-conda-linux-gnu/sysroot)
set(CMAKE_C_STANDARD_INCLUDE_DIRECTORIES ${CULVERT_RELEASE_DEPS}/libraries/include
    ${CULVERT_RELEASE_DEPS}/kernel/x86_64-conda-linux-gnu/sysroot/usr/include)
set(CMAKE_FIND_ROOT_PATH ${CULVERT_RELEASE_DEPS}/libraries)
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
set(OPENSSL_USE_STATIC_LIBS ON)

# Without -B, Debian's gcc finds the machine's libc in spite of --sysroot. Without -z defs, a library
# could use a function that this glibc lacks.
foreach(kind EXE SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT "-B${CMAKE_SYSROOT}/usr/lib64 -Wl,--as-needed,-z,defs")
endforeach()
# These were not yet part of libc.so.6.
set(CMAKE_C_STANDARD_LIBRARIES_INIT "-lpthread -ldl -lrt")
