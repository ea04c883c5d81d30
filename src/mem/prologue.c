#include "mem/prologue.h"

#include <Zydis/Zydis.h>

#include "base/numbers.h"

#define SEARCH_BYTES 4096 // of a function, for branches into its first instructions
#define OUT_OF_REACH "it refers to an address too far from the free ones"

enum {
    OPCODE_JUMP = 0xe9,
    OPCODE_SHORT_JUMP = 0xeb,
    OPCODE_SHORT_CONDITION = 0x70, // plus the condition
    OPCODE_ESCAPE = 0x0f,
    OPCODE_NEAR_CONDITION = 0x80 // after the escape, plus the condition
};

struct instruction {
    uint8_t *start;
    uint8_t *end;
    uint8_t *branch_target; // of a direct jump or call
    ZydisDecodedInstruction decoded;
};

// Zydis reads no byte beyond the instruction.
static bool decode(uint8_t *code, struct instruction *instruction)
{
    ZydisDecoder decoder;
    ZydisDecodedInstruction *decoded = &instruction->decoded;
    ZydisDecoderInit(&decoder, ZYDIS_MACHINE_MODE_LONG_64, ZYDIS_STACK_WIDTH_64);
    if (ZYAN_FAILED(ZydisDecoderDecodeInstruction(&decoder, NULL, code,
                                                  ZYDIS_MAX_INSTRUCTION_LENGTH, decoded)))
        return false;
    instruction->start = code;
    instruction->end = code + decoded->length;
    instruction->branch_target =
        decoded->raw.imm[0].is_relative ? instruction->end + decoded->raw.imm[0].value.s : NULL;
    return true;
}

static bool ends_flow(const struct instruction *instruction)
{
    ZydisMnemonic name = instruction->decoded.mnemonic;
    return name == ZYDIS_MNEMONIC_JMP || name == ZYDIS_MNEMONIC_RET || name == ZYDIS_MNEMONIC_UD2 ||
           name == ZYDIS_MNEMONIC_INT3 || name == ZYDIS_MNEMONIC_HLT;
}

static bool is_padding(uint8_t *start, const uint8_t *end)
{
    struct instruction at = {.end = start};
    while (at.end < end)
        if (!decode(at.end, &at) || (at.decoded.mnemonic != ZYDIS_MNEMONIC_NOP &&
                                     at.decoded.mnemonic != ZYDIS_MNEMONIC_INT3))
            return false;
    return true;
}

// Follows the function until it ends with no branch still pointing further on.
static bool branches_into_jump(uint8_t *start)
{
    const uint8_t *furthest = start, *limit = start + SEARCH_BYTES;
    struct instruction at = {.end = start};
    while (at.end < limit && decode(at.end, &at)) {
        const uint8_t *target = at.branch_target;
        if (target > start && target < start + JUMP_BYTES)
            return true;
        if (target > furthest && target < limit && at.decoded.mnemonic != ZYDIS_MNEMONIC_CALL)
            furthest = target;
        if (ends_flow(&at) && furthest < at.end)
            break;
    }
    return false;
}

static bool put_offset(uint8_t *field, const void *from, const void *target)
{
    int64_t distance = (int64_t)((uintptr_t)target - (uintptr_t)from);
    int32_t offset = (int32_t)distance;
    memcpy(field, &offset, sizeof offset);
    return offset == distance;
}

bool jump_encode(uint8_t code[JUMP_BYTES], const void *place, const void *target)
{
    code[0] = OPCODE_JUMP;
    return put_offset(code + 1, (const uint8_t *)place + JUMP_BYTES, target);
}

// These return the end of what they wrote, or NULL if the target is out of reach.
static uint8_t *put_jump(uint8_t *out, const void *target)
{
    return jump_encode(out, out, target) ? out + JUMP_BYTES : NULL;
}

static uint8_t *widen_branch(uint8_t *out, const struct instruction *branch)
{
    uint8_t opcode = branch->decoded.opcode;
    if (opcode == OPCODE_SHORT_JUMP)
        return put_jump(out, branch->branch_target);
    if ((opcode & 0xf0) == OPCODE_SHORT_CONDITION) {
        *out++ = OPCODE_ESCAPE;
        *out++ = OPCODE_NEAR_CONDITION | (opcode & 0x0f);
        return put_offset(out, out + 4, branch->branch_target) ? out + 4 : NULL;
    }
    // loop and jrcxz have no long form. Taken, they land on a jump; otherwise that is skipped.
    const uint8_t detour[] = {2, OPCODE_SHORT_JUMP, JUMP_BYTES};
    out = mempcpy(out, branch->start, branch->decoded.length - 1U);
    return put_jump(mempcpy(out, detour, sizeof detour), branch->branch_target);
}

static uint8_t *move(uint8_t *out, const struct instruction *instruction)
{
    const ZydisDecodedInstruction *decoded = &instruction->decoded;
    bool is_branch = decoded->raw.imm[0].is_relative;
    if (is_branch && decoded->raw.imm[0].size == 8)
        return widen_branch(out, instruction);
    uint8_t *end = mempcpy(out, instruction->start, decoded->length);
    bool reaches = true;
    if (is_branch)
        reaches = decoded->raw.imm[0].size == 32 &&
                  put_offset(out + decoded->raw.imm[0].offset, end, instruction->branch_target);
    else if (decoded->attributes & ZYDIS_ATTRIB_IS_RELATIVE)
        reaches = put_offset(out + decoded->raw.disp.offset, end,
                             instruction->end + decoded->raw.disp.value);
    return reaches ? end : NULL;
}

const char *prologue_move(uint8_t *function, uint8_t *trampoline, struct prologue *prologue)
{
    struct instruction at;
    uint8_t *start = function, *out = trampoline;
    if (decode(function, &at) && at.decoded.mnemonic == ZYDIS_MNEMONIC_ENDBR64) {
        out = mempcpy(out, function, at.decoded.length);
        start = at.end;
    }
    if (branches_into_jump(start))
        return "it branches into its own first bytes";
    const uint8_t *jump_end = start + JUMP_BYTES;
    for (at.end = start; at.end < jump_end;) {
        if (!decode(at.end, &at))
            return "it starts with an unknown instruction";
        if (at.decoded.mnemonic == ZYDIS_MNEMONIC_INT3)
            return "it has a debugger's breakpoint";
        if (at.decoded.mnemonic == ZYDIS_MNEMONIC_CALL && at.end < jump_end)
            return "a running call could return into its first bytes";
        if (at.start == start)
            *prologue = (struct prologue){start, at.decoded.length};
        if (!(out = move(out, &at)))
            return OUT_OF_REACH;
        if (ends_flow(&at))
            return is_padding(at.end, jump_end) ? NULL : "it is shorter than a jump";
    }
    return put_jump(out, at.end) ? NULL : OUT_OF_REACH;
}
