#include "tables/unknown_slots.h"

    .text
    .balign UNKNOWN_SLOT_BYTES
    .globl unknown_slots
    .hidden unknown_slots, unknown_slot_called
unknown_slots:
    .set number, 0
    .rept TABLE_LIMIT * SLOT_LIMIT
    movl $number, %edi
    jmp unknown_slot_called
    .balign UNKNOWN_SLOT_BYTES
    .set number, number + 1
    .endr

    .section .note.GNU-stack, "", @progbits
