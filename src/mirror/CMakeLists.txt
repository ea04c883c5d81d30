add_library(mirror STATIC mirror.c)
