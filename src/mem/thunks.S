// One entry point for each site. It passes the site to the site's handler as a sixth argument,
// which no hooked call has, and leaves the others as they are.
#include "mem/site_limits.h"

    .text
    .balign THUNK_BYTES
    .globl site_thunks
    .hidden site_thunks, sites
    .type site_thunks, @function
site_thunks:
    .cfi_startproc
    .set offset, 0
    .rept SITE_LIMIT
    // After reloc, dlsym gives these. UCX can patch them too, since they start with plain moves.
    .rept 3
    movl $offset, %eax
    .endr
    leaq sites(%rip), %r9
    addq %rax, %r9
    jmp *(%r9)
    .balign THUNK_BYTES
    .set offset, offset + SITE_BYTES
    .endr
    .cfi_endproc
    .size site_thunks, . - site_thunks

    .section .note.GNU-stack, "", @progbits
