find_package(OpenSSL 3 REQUIRED)
add_library(bridge STATIC bulk.c early_uploads.c far.c far_images.c far_memory.c image_cache.c channels.c mail.c near.c
            near_images.c near_memory.c regions.c sentries.c session.c transfers.c)
add_dependencies(bridge generate-cuda)
target_link_libraries(bridge PUBLIC link coherence wire OpenSSL::Crypto pthread)
# A parcel uses only the fields that its kind needs.
target_compile_options(bridge PRIVATE -Wno-missing-field-initializers)
# Passing one by value draws a note about GCC 4.4.
target_compile_options(bridge PRIVATE -Wno-psabi)
