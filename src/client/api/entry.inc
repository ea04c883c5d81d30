// The exported entry points. UCX patches these, and can move only a few kinds of instruction, so
// each starts with 15 bytes of plain moves, has its own address, and has no endbr64.

    .section .note.GNU-stack, "", @progbits

    .section .data.rel.ro, "aw"
    .balign 8
    .globl entry_addresses
    .hidden entry_addresses, entry_counts, entry_is_observed, entries_are_watched, observe_call
entry_addresses:

    .data
    .balign 8
    .globl entry_targets
    .hidden entry_targets
entry_targets:

// An entry point comes here, with its number in %eax, while calls are counted or observed.
    .text
watched_entry:
    .cfi_startproc
    leaq entry_counts(%rip), %r11
    lock incq (%r11, %rax, 8)
    leaq entry_is_observed(%rip), %r11
    cmpb $0, (%r11, %rax)
    jne 1f
    leaq entry_targets(%rip), %r11
    jmp *(%r11, %rax, 8)
    // It puts 11 arguments in an array, the most that such a call has.
1:  .irp argument, 40(%rsp), 40(%rsp), 40(%rsp), 40(%rsp), 40(%rsp), %r9, %r8, %rcx, %rdx, %rsi, %rdi
    pushq \argument
    .cfi_adjust_cfa_offset 8
    .endr
    movl %eax, %edi
    movq %rsp, %rsi
    call observe_call
    addq $88, %rsp
    .cfi_adjust_cfa_offset -88
    ret
    .cfi_endproc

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
    cmpb $0, entries_are_watched(%rip)
    jne watched_entry
    jmp *entry_targets + 8 * \number(%rip)
    .cfi_endproc
    .size \symbol, . - \symbol

    .section .data.rel.ro
    .quad .Lentry\number
    .data
    .quad \target
.endm
