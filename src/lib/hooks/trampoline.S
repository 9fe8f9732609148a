/* The dl functions act on behalf of their caller: RTLD_NEXT, RPATH and $ORIGIN all depend on the return address.
 * So each hook only asks a C function where to go, and jumps there with the stack as it found it.
 * The function gets a pointer to the three arguments, which it may change. */

#if defined(__x86_64__)
.macro JUMP name, choose
    .globl \name
    .type \name, @function
\name:
    .cfi_startproc
    endbr64
    sub $24, %rsp
    .cfi_adjust_cfa_offset 24
    mov %rdi, (%rsp)
    mov %rsi, 8(%rsp)
    mov %rdx, 16(%rsp)
    mov %rsp, %rdi
    call \choose
    mov (%rsp), %rdi
    mov 8(%rsp), %rsi
    mov 16(%rsp), %rdx
    add $24, %rsp
    .cfi_adjust_cfa_offset -24
    jmp *%rax
    .cfi_endproc
    .size \name, . - \name
.endm
#elif defined(__aarch64__)
.macro JUMP name, choose
    .globl \name
    .type \name, %function
\name:
    .cfi_startproc
    hint #34 /* bti c */
    stp x29, x30, [sp, #-48]!
    .cfi_adjust_cfa_offset 48
    .cfi_rel_offset x30, 8
    stp x0, x1, [sp, #16]
    str x2, [sp, #32]
    add x0, sp, #16
    bl \choose
    mov x16, x0
    ldp x0, x1, [sp, #16]
    ldr x2, [sp, #32]
    ldp x29, x30, [sp], #48
    .cfi_adjust_cfa_offset -48
    .cfi_restore x30
    br x16
    .cfi_endproc
    .size \name, . - \name
.endm
#else
#error "gpuquota runs on x86-64 and aarch64"
#endif

    .text
    JUMP dlsym, choose_dlsym
    JUMP dlvsym, choose_dlvsym
    JUMP dlopen, choose_dlopen
    JUMP dlmopen, choose_dlmopen
    JUMP dlsym_in_libc, choose_dlsym_in_libc
    JUMP dlopen_in_namespace, choose_dlopen_in_namespace
    .hidden dlsym_in_libc, dlopen_in_namespace

    .section .note.GNU-stack, "", %progbits
