// The bridge serves one session in a process's life, and leaves its state behind. This header is
// forced into its sources, so that its variables and memory can be put back for the next input.
#pragma once
#ifdef __clang__
#pragma clang section bss = "sandbox_bss" data = "sandbox_data"
#endif

#define malloc sandbox_malloc
#define aligned_alloc sandbox_aligned_alloc
#define calloc sandbox_calloc
#define realloc sandbox_realloc
#define free sandbox_free
#define mmap sandbox_mmap
#define munmap sandbox_munmap
#define close sandbox_close
