add_library(mirror STATIC changes.c mirror.c)
