// Kernels for programs that use the driver API alone. They do what those of kernels.cu do, and the
// text is old enough for any driver and GPU that culvert supports.
#pragma once

#define PTX_LEAVE_UNLESS_FIRST_THREAD                                                              \
    "  mov.u32 %r0, %tid.x;    mov.u32 %r1, %tid.y;    or.b32 %r0, %r0, %r1;\n"                    \
    "  mov.u32 %r1, %tid.z;    or.b32 %r0, %r0, %r1;\n"                                            \
    "  mov.u32 %r1, %ctaid.x;  or.b32 %r0, %r0, %r1;\n"                                            \
    "  mov.u32 %r1, %ctaid.y;  or.b32 %r0, %r0, %r1;\n"                                            \
    "  mov.u32 %r1, %ctaid.z;  or.b32 %r0, %r0, %r1;\n"                                            \
    "  setp.ne.u32 %p0, %r0, 0;\n"                                                                 \
    "  @%p0 ret;\n"

static const char KERNELS_PTX[] =
    ".version 7.0\n"
    ".target sm_75\n"
    ".address_size 64\n"
    ".visible .global .align 4 .u32 device_total = 1000;\n"

    ".visible .entry fold_word(.param .u64 word, .param .u32 value) {\n"
    "  .reg .pred %p<1>;  .reg .b32 %r<2>;  .reg .b64 %a<1>;\n" PTX_LEAVE_UNLESS_FIRST_THREAD
    "  ld.param.u64 %a0, [word];\n"
    "  ld.param.u32 %r1, [value];\n"
    "  ld.u32 %r0, [%a0];\n"
    "  mad.lo.u32 %r0, %r0, 31, %r1;\n"
    "  st.u32 [%a0], %r0;\n"
    "  ret;\n"
    "}\n"

    ".visible .entry store_through_link(.param .u64 link, .param .u32 value) {\n"
    "  .reg .b32 %r<1>;  .reg .b64 %a<1>;\n"
    "  ld.param.u64 %a0, [link];  ld.param.u32 %r0, [value];\n"
    "  ld.u64 %a0, [%a0];\n"
    "  st.u32 [%a0], %r0;\n"
    "  ret;\n"
    "}\n"

    ".visible .entry await_word(.param .u64 word, .param .u32 value) {\n"
    "  .reg .pred %p<1>;  .reg .b32 %r<2>;  .reg .b64 %a<1>;\n"
    "  ld.param.u64 %a0, [word];  ld.param.u32 %r1, [value];\n"
    "again:\n"
    "  ld.volatile.u32 %r0, [%a0];\n"
    "  setp.ne.u32 %p0, %r0, %r1;\n"
    "  @%p0 bra again;\n"
    "  ret;\n"
    "}\n"

    ".visible .entry add_to_each(.param .u64 words, .param .u32 count, .param .u32 amount) {\n"
    "  .reg .pred %p<1>;  .reg .b32 %r<3>;  .reg .b64 %a<1>;\n"
    "  mov.u32 %r0, %ctaid.x;  mov.u32 %r1, %ntid.x;  mov.u32 %r2, %tid.x;\n"
    "  mad.lo.u32 %r0, %r0, %r1, %r2;\n"
    "  ld.param.u32 %r1, [count];\n"
    "  setp.ge.u32 %p0, %r0, %r1;\n"
    "  @%p0 ret;\n"
    "  ld.param.u64 %a0, [words];\n"
    "  mad.wide.u32 %a0, %r0, 4, %a0;\n"
    "  ld.param.u32 %r1, [amount];\n"
    "  ld.u32 %r2, [%a0];\n"
    "  add.u32 %r2, %r2, %r1;\n"
    "  st.u32 [%a0], %r2;\n"
    "  ret;\n"
    "}\n";
