// The exported entry points. UCX patches these, and can move only a few kinds of instruction, so
// each starts with 15 bytes of plain moves, has its own address, and has no endbr64.

    .section .note.GNU-stack, "", @progbits

    .section .data.rel.ro, "aw"
    .balign 8
    .globl entry_addresses
    .hidden entry_addresses, entry_counts, stats_enabled
entry_addresses:

    .data
    .balign 8
    .globl entry_targets
    .hidden entry_targets
entry_targets:

.macro entry number, symbol, target
    .text
    .balign 16
    .globl \symbol
    .hidden \target
    .type \symbol, @function
\symbol:
.Lentry\number:
    .cfi_startproc
    .rept 3
    movl $\number, %eax
    .endr
    cmpb $0, stats_enabled(%rip)
    je 1f
    lock incq entry_counts + 8 * \number(%rip)
1:  jmp *entry_targets + 8 * \number(%rip)
    .cfi_endproc
    .size \symbol, . - \symbol

    .section .data.rel.ro
    .quad .Lentry\number
    .data
    .quad \target
.endm
