find_path(ZYDIS_INCLUDE_DIR Zydis/Disassembler.h) # new in version 4
find_library(ZYDIS_LIBRARY Zydis)
if(NOT ZYDIS_INCLUDE_DIR OR NOT ZYDIS_LIBRARY)
  message(NOTICE "libculvert-mem is left out: it needs Zydis 4 (Debian's libzydis-dev)")
  return()
endif()

add_library(mem-objects OBJECT
  bistro.c driver.c elf_object.c errors.c events.c handlers.c ipc_cache.c ipc_handle.c ledger.c
  options.c patch.c prologue.c rcache.c read_lock.c reloc.c setup.c sites.c threads.c thunks.S
  type_cache.c)
target_include_directories(mem-objects PRIVATE ${CMAKE_SOURCE_DIR}/include)
target_include_directories(mem-objects SYSTEM PRIVATE ${ZYDIS_INCLUDE_DIR})
# Handlers and callbacks have their parameters given.
target_compile_options(mem-objects PRIVATE $<$<COMPILE_LANGUAGE:C>:-Wno-unused-parameter>)

# One object, with what it uses of os and base and only the public symbols left global, so that the static
# library claims no other names in its user's program.
add_custom_command(OUTPUT culvert-mem.o
  COMMAND ${CMAKE_LINKER} -r -o culvert-mem.o $<TARGET_OBJECTS:mem-objects> $<TARGET_FILE:os>
          $<TARGET_FILE:base>
  COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=culvert_mem_* culvert-mem.o
  DEPENDS mem-objects $<TARGET_OBJECTS:mem-objects> os base
  COMMAND_EXPAND_LISTS VERBATIM)
add_library(mem-static STATIC culvert-mem.o)
target_link_libraries(mem-static INTERFACE ${ZYDIS_LIBRARY} ${CMAKE_DL_LIBS} pthread)

add_library(mem SHARED $<TARGET_OBJECTS:mem-objects>)
target_link_libraries(mem PRIVATE os ${ZYDIS_LIBRARY} ${CMAKE_DL_LIBS} pthread)
target_link_options(mem PRIVATE
  -Wl,-Bsymbolic,-z,nodelete,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

set_target_properties(mem PROPERTIES SOVERSION 0)
set_target_properties(mem mem-static PROPERTIES
  OUTPUT_NAME culvert-mem LINKER_LANGUAGE C
  INTERFACE_INCLUDE_DIRECTORIES ${CMAKE_SOURCE_DIR}/include
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/lib ARCHIVE_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/lib)

configure_file(${CMAKE_SOURCE_DIR}/include/culvert/mem.h ${CMAKE_BINARY_DIR}/include/culvert/mem.h
  COPYONLY)
configure_file(culvert-mem.pc.in ${CMAKE_BINARY_DIR}/lib/pkgconfig/culvert-mem.pc @ONLY)
