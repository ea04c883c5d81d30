// Moves the first instructions of an x86-64 function elsewhere, to make room for a jump.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define JUMP_BYTES 5
#define TRAMPOLINE_BYTES 64

struct prologue {
    uint8_t *start; // where the jump goes: after an endbr64, which has to stay
    size_t first_instruction_bytes;
};

// Fills `trampoline` with code that does what a call of `function` does, even once the jump is in
// place. Changes nothing else. Returns NULL, or why the function cannot be patched.
const char *prologue_move(uint8_t *function, uint8_t *trampoline, struct prologue *prologue);

// Encodes a jump that will run at `place`. False if the target is out of its reach.
bool jump_encode(uint8_t code[JUMP_BYTES], const void *place, const void *target);
