// Joins the peaks of rows over a cluster, where each of its COUNT blocks holds a part of one block of scales.
//
// A warp deals only with the warp of the same number in each block: it stores its peaks in their shared memory, and
// waits for theirs. It can then be only one exchange ahead of them, so two mailboxes in turn are enough.
#pragma once
#include "hopper.cuh"

template <int COUNT> struct Mailbox {
    alignas(16) float peaks[8][COUNT][2];  // by the lanes' group of four, the sender, and the upper or lower row
    Barrier full;
};

template <int COUNT> struct ClusterPeaks {
    static constexpr int SHARERS = COUNT;
    Mailbox<COUNT> (&boxes)[2];
    u32 number;  // of this warp's exchanges so far

    DEVICE void operator()(float (&peaks)[2]) const {
        Mailbox<COUNT>& box = boxes[number % 2];
        const int lane = threadIdx.x % 32;
        auto& sent = box.peaks[lane / 4];
        if (lane == 0) box.full.arrive_expecting(sizeof(box.peaks));
        UNROLL for (int first = 0; first < COUNT; first += 4) {
            const int rank = first + lane % 4;
            if (rank < COUNT)
                asm volatile("{ .reg .b32 at, done; mapa.shared::cluster.u32 at, %0, %2;"
                             " mapa.shared::cluster.u32 done, %1, %2;"
                             " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32"
                             " [at], {%3, %4}, [done]; }"
                             ::"r"(shared_address(sent[blockIdx.x % COUNT])), "r"(shared_address(&box.full)), "r"(rank),
                             "r"(__float_as_uint(peaks[0])), "r"(__float_as_uint(peaks[1])) : "memory");
        }
        box.full.wait(number / 2 % 2);
        UNROLL for (int i = 0; i < 2 * COUNT; i++) peaks[i % 2] = op_max(peaks[i % 2], sent[i / 2][i % 2]);
    }
};
