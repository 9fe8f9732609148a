/* The stubs that stand in for libcuda's functions: STUB_COUNT of them, STUB_SIZE bytes apart. Each passes its
 * number to stub_call in the fourth floating-point argument, which no CUDA function has. */
#include "lib/suspend/stub_layout.h"

    .text
    .balign STUB_SIZE
    .globl cuda_stubs
    .hidden cuda_stubs, stub_call
    .type cuda_stubs, %function
cuda_stubs:
    .cfi_startproc
    .set number, 0
    .rept STUB_COUNT
#if defined(__x86_64__)
    endbr64
    mov $number, %r11d
    jmp 1f
#else
    hint #34 /* bti c */
    mov x17, #number
    b 1f
#endif
    .balign STUB_SIZE
    .set number, number + 1
    .endr
#if defined(__x86_64__)
1:  movq %r11, %xmm3
    jmp stub_call
#else
1:  fmov d3, x17
    b stub_call
#endif
    .cfi_endproc
    .size cuda_stubs, . - cuda_stubs

    .section .note.GNU-stack, "", %progbits
