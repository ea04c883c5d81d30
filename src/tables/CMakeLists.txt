add_library(tables STATIC context_storage.c export_tables.c handshake.c md2.c symbols.c
            unknown_slots.S ${GENERATED_DIR}/symbol_table.c)
add_dependencies(tables generate-cuda)
target_link_libraries(tables PUBLIC base)
