// Hopper's mbarriers, TMA (the tensor memory accelerator) and wgmma. Shared memory is addressed by 32-bit offsets.
//
// The launcher writes `wgmma` itself, for each width that a kernel uses, as each accumulator is an operand.
#pragma once
#include "values.cuh"

template <class T> DEVICE T& shared_memory() {
    extern __shared__ __align__(1024) u8 dynamic_shared[];
    return *(T*)dynamic_shared;
}

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// A phase ends when `count` threads have arrived and every byte that was expected has landed.
struct Barrier {
    u64 state;

    DEVICE void init(int count) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
    }
    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }
    // At the same barrier in the block of the cluster that has this rank.
    DEVICE void arrive_in_block(int rank) {
        asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1;"
                     " mbarrier.arrive.shared::cluster.b64 _, [at]; }"
                     ::"r"(shared_address(this)), "r"(rank) : "memory");
    }
    DEVICE void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }
    // Returns once the phase with this parity has ended. On a new barrier, parity 1 has.
    DEVICE void wait(int parity) {
        asm volatile(
            "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }"
            ::"r"(shared_address(this)), "r"(parity) : "memory");
    }
};

// Orders this thread's ordinary writes to shared memory before reads by TMA or by wgmma.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void sync_warpgroups(int id, int count) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(128 * count) : "memory");
}

DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

DEVICE void prefetch_tensor_map(const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

DEVICE void tma_load_bulk(void* to, const void* from, int bytes, Barrier& done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&done)) : "memory");
}

DEVICE void tma_load_2d(void* to, const void* map, int column, int row, Barrier& done) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(shared_address(to)), "l"(map), "r"(column), "r"(row), "r"(shared_address(&done)) : "memory");
}

DEVICE void tma_load_5d(void* to, const void* map, int c, int x, int y, int z, int n, Barrier& done) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
                 ::"r"(shared_address(to)), "l"(map), "r"(c), "r"(x), "r"(y), "r"(z), "r"(n), "r"(shared_address(&done))
                 : "memory");
}

// As the first two above, to the same place in all BLOCKS of a cluster. Each block's own barrier counts the bytes.
template <int BLOCKS> DEVICE void tma_multicast_bulk(void* to, const void* from, int bytes, Barrier& done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1], %2, [%3], %4;"
                 ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&done)),
                 "h"((u16)((1 << BLOCKS) - 1)) : "memory");
}

template <int BLOCKS> DEVICE void tma_multicast_2d(void* to, const void* map, int column, int row, Barrier& done) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(shared_address(to)), "l"(map), "r"(column), "r"(row), "r"(shared_address(&done)),
                 "h"((u16)((1 << BLOCKS) - 1)) : "memory");
}

// Into L2 only.
DEVICE void tma_prefetch_bulk(const void* from, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

// One tap of a run of windows, the first of which has its corner at (n, y, x).
DEVICE void tma_load_im2col(void* to, const void* map, int c, int x, int y, int n, int tap_x, int tap_y, Barrier& done) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};"
        ::"r"(shared_address(to)), "l"(map), "r"(c), "r"(x), "r"(y), "r"(n), "r"(shared_address(&done)),
        "h"((u16)tap_x), "h"((u16)tap_y) : "memory");
}

// The same with one spatial axis, and with three.
DEVICE void tma_load_im2col(void* to, const void* map, int c, int x, int n, int tap_x, Barrier& done) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4}], [%5], {%6};"
        ::"r"(shared_address(to)), "l"(map), "r"(c), "r"(x), "r"(n), "r"(shared_address(&done)), "h"((u16)tap_x)
        : "memory");
}

DEVICE void tma_load_im2col(
    void* to, const void* map, int c, int x, int y, int z, int n, int tap_x, int tap_y, int tap_z, Barrier& done) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], {%8, %9, %10};"
        ::"r"(shared_address(to)), "l"(map), "r"(c), "r"(x), "r"(y), "r"(z), "r"(n), "r"(shared_address(&done)),
        "h"((u16)tap_x), "h"((u16)tap_y), "h"((u16)tap_z) : "memory");
}

// 16 bytes, by this thread. They have landed after `cp_async_wait_all`.
DEVICE void cp_async_16(void* to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// With a predicate, as a branch would keep the assembler from putting it between mma instructions. Past `bytes` it writes zeros.
DEVICE void cp_async_if(bool wanted, void* to, const void* from, int bytes = 16) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.cg.shared.global [%1], [%2], 16, %3; }"
                 ::"r"((int)wanted), "r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
}

// Copies 16 bytes, or writes zeros. What is read ONCE is the first to leave L2.
template <bool ONCE = false> DEVICE void cp_async_or_zero(void* to, const void* from, bool real) {
    if constexpr (ONCE)
        asm volatile("{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once;"
                     " cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, once; }"
                     ::"r"(shared_address(to)), "l"(from), "r"(real ? 16 : 0) : "memory");
    else
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     ::"r"(shared_address(to)), "l"(from), "r"(real ? 16 : 0) : "memory");
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void cp_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four matrices of 8 × 8 two-byte elements. Lanes 8m to 8m + 7 name the rows of matrix m, and lane 4g + t gets
// elements 2t and 2t + 1 of its row g, or of its column g if TRANS.
template <bool TRANS> DEVICE void ldmatrix(u32* to, const void* row) {
    if constexpr (TRANS)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
}

// The reverse of a TRANS load, for two matrices whose 16 rows are adjacent. Lanes 0 to 15, and again the rest, name them.
DEVICE void stmatrix_trans(void* row, u32 first, u32 second) {
#if __CUDA_ARCH__ < 900
    u32* word = (u32*)row - threadIdx.x % 16 * 4 + threadIdx.x % 32;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(first));
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(second));
    word[0] = first, word[32] = second;
#else
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1,%2};"
                 ::"r"(shared_address(row)), "r"(first), "r"(second) : "memory");
#endif
}

template <int COUNT> DEVICE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A wgmma descriptor's matrix, `bytes` on. The address is the low field, and cannot carry out of it.
DEVICE u64 advanced(u64 matrix, int bytes) { return matrix >> 32 << 32 | ((u32)matrix + bytes / 16); }

// Blocks of 8 rows × 16 bytes, 128 bytes apart down the rows and `step` bytes apart along them.
DEVICE u64 unswizzled(u32 address, int step) { return 8ull << 32 | (step / 16 << 16 | address >> 4); }

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// For a count below LIMIT that is known once loops are unrolled.
template <int LIMIT> DEVICE void wgmma_wait_for_all_but(int pending) {
    if (pending == LIMIT - 1) wgmma_wait<LIMIT - 1>();
    else if constexpr (LIMIT > 1) wgmma_wait_for_all_but<LIMIT - 1>(pending);
}

// Keeps the compiler from moving uses of accumulators across a wait.
template <int N> DEVICE void pin(int (&sums)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(sums[i])::"memory");
}

template <int N> DEVICE void pin(float (&sums)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(sums[i])::"memory");
}
