// The instructions that C++ cannot spell. No CUDA header is included, which keeps compiles short.
#pragma once

// Programmatic dependent launch: a kernel may start while the one before it ends. Until `await_inputs`
// it may read constants only. Every kernel calls it, so that its own end implies the end of all before it.
DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE float max_or_nan(float a, float b) {
    float r;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b));
    return r;
}

DEVICE float min_or_nan(float a, float b) {
    float r;
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b));
    return r;
}

DEVICE float saturated_fma(float a, float b, float c) {
    float r;
    asm("fma.rn.sat.f32 %0, %1, %2, %3;" : "=f"(r) : "f"(a), "f"(b), "f"(c));
    return r;
}

DEVICE float approximate_reciprocal(float a) {
    float r;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(a));
    return r;
}

// From global memory that no kernel writes, through L1.
DEVICE u32 load_constant_byte(const void* base, u32 offset) {
    u32 r;
    asm("ld.global.nc.u8 %0, [%1];" : "=r"(r) : "l"((const u8*)base + offset));
    return r;
}

DEVICE void prefetch_global(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

DEVICE float f16_to_float(u32 bits) {
    float r;
    asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"((u16)bits));
    return r;
}

DEVICE u32 pack_f16(float low, float high) {
    u32 r;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
    return r;
}

DEVICE u32 pack_bf16(float low, float high) {
    u32 r;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
    return r;
}

#if __CUDA_ARCH__ >= 890
// The conversion keeps NaN, as all ones below the sign. Adding 1 carries those into the sign, which `prmt` spreads.
DEVICE u32 pack_f8(float a, float b, float c, float d) {
    u32 word, is_nan;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        " mov.b32 %0, {low, high}; }" : "=r"(word) : "f"(a), "f"(b), "f"(c), "f"(d));
    asm("prmt.b32 %0, %1, 0, 0xba98;" : "=r"(is_nan) : "r"((word & 0x7f7f7f7f) + 0x01010101));
    return word & ~is_nan;
}
#endif

// Rounds and saturates two floats, and shifts them into `word` from below. The assembler makes this one F2IP.
template <bool SIGNED> DEVICE u32 push_bytes(float low, float high, u32 word) {
    const int i = __float2int_rn(low), j = __float2int_rn(high);
    u32 r;
    if constexpr (SIGNED) asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3;" : "=r"(r) : "r"(j), "r"(i), "r"(word));
    else asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;" : "=r"(r) : "r"(j), "r"(i), "r"(word));
    return r;
}

template <bool SIGNED> DEVICE u32 pack_bytes(float a, float b, float c, float d) {
    return push_bytes<SIGNED>(a, b, push_bytes<SIGNED>(c, d, 0));
}

// c + the dot product of four bytes of a, signed or not, with four signed bytes of b.
template <bool SIGNED> DEVICE int dot4(u32 a, u32 b, int c) {
    if constexpr (SIGNED) asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    else asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    return c;
}

// c + the dot product of the two 16-bit halves of a with the low or HIGH two bytes of b, signed or not.
template <bool SIGNED, bool HIGH> DEVICE int dot2(u32 a, u32 b, int c) {
    if constexpr (SIGNED && HIGH) asm("dp2a.hi.s32.s32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    else if constexpr (SIGNED) asm("dp2a.lo.s32.s32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    else if constexpr (HIGH) asm("dp2a.hi.s32.u32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    else asm("dp2a.lo.s32.u32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    return c;
}

// A warp's product of 16 rows by 8 columns over 32 bytes, chosen by the operands' type.
DEVICE void mma(i8, int (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

DEVICE void mma(f16, float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

DEVICE void mma(bf16, float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The same over 16 bytes.
DEVICE void mma(i8, int (&d)[4], const u32 (&a)[2], u32 b) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(b));
}
