// Functions of one argument with the first instructions that patching must move, or refuse.
.macro function name
    .balign 16, 0xcc
    .globl \name
    .type \name, @function
\name:
.endm

    .data
seven:  .long 7
target: .quad add_one

    .text
add_one:
    leal 1(%rdi), %eax
    ret

function frame
    push %rbp
    mov %rsp, %rbp
    push %rbx
    leal (%rdi, %rdi), %eax
    pop %rbx
    pop %rbp
    ret

function marked
    endbr64
    sub $8, %rsp
    leal 3(%rdi), %eax
    add $8, %rsp
    ret

function relative_with_immediate
    cmpl $7, seven(%rip)
    sete %al
    movzbl %al, %eax
    add %edi, %eax
    ret

function relative_vector
    push %rbx
    movd seven(%rip), %xmm0
    movd %xmm0, %eax
    imul %edi, %eax
    pop %rbx
    ret

function short_condition
    test %edi, %edi
    je 1f
    mov $10, %eax
    ret
1:  mov $20, %eax
    ret

function near_condition
    test %edi, %edi
    {disp32} jne add_one
    mov $30, %eax
    ret

function counter_condition
    mov %edi, %ecx
    jecxz 1f
    mov $40, %eax
    ret
1:  mov $50, %eax
    ret

function short_jump
    jmp 1f
    .balign 16
1:  leal 5(%rdi), %eax
    ret

function near_jump
    {disp32} jmp add_one

function indirect_jump
    jmp *target(%rip)

function near_call
    push %rbx
    call add_one
    pop %rbx
    add %eax, %eax
    ret

// A thread that is preempted here has mostly stopped after one of the pauses.
function slow
    pause
    pause
    leal 4(%rdi), %eax
    ret

function tiny
    mov %edi, %eax
    ret

    .balign 64, 0xcc
    .skip 63, 0xcc
    .globl across_cache_lines
across_cache_lines:
    mov %edi, %eax
    add $9, %eax
    ret

function loops_into_itself
    xor %eax, %eax
1:  add $2, %eax
    dec %edi
    jns 1b
    ret

function returns_into_itself
    push %rbx
    call *%rsi
    pop %rbx
    ret

function too_short
    xor %eax, %eax
    ret
    mov $1, %eax
    ret

    .section .note.GNU-stack, "", @progbits
