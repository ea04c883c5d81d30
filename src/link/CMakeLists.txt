# The static library comes first, so that the programs run on machines without LZ4.
find_library(LZ4_LIBRARY NAMES liblz4.a lz4 REQUIRED)
find_path(LZ4_INCLUDE_DIR lz4.h REQUIRED)

add_library(link STATIC backlog.c bell.c bulk.c conduit.c hub.c line.c link.c packer.c transfers.c
            trunk.c)
target_include_directories(link SYSTEM PRIVATE ${LZ4_INCLUDE_DIR})
target_link_libraries(link PUBLIC base PRIVATE ${LZ4_LIBRARY})
