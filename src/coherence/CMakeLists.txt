add_library(coherence STATIC changes.c publisher.c)
target_link_libraries(coherence PUBLIC base)
