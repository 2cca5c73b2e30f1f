// Max and mean pooling with a small window, on [N, D, H, W, C]. A thread makes RUN channels of ROWS outputs.
//
// It walks down the image. Each row of the input is pooled once across the window's depth and width, and
// then joins every output whose window holds it.
#include "problem.cuh"
#include "totals.cuh"

constexpr int DEPTH = Window::at(0), TAPS = Window::at(1), ACROSS = Window::at(2);
constexpr int HEIGHT = (ROWS - 1) * Stride::at(1) + (TAPS - 1) * Dilation::at(1) + 1;
using Pooled = Totals<X::Element, RUN, IS_MAX, DEPTH * TAPS * ACROSS>;

// One axis of an output's window.
template <int AXIS> struct Reach {
    Index first, size, end;

    DEVICE Reach(const Args& args, Index output)
        : first(output * (Index)Stride::at(AXIS) - (Index)Before::at(args, AXIS)), size(Image::at(args, AXIS)),
          end(size + After::at(args, AXIS)) {}

    DEVICE Index pixel(int tap) const { return first + tap * (Index)Dilation::at(AXIS); }
    DEVICE bool has(Index pixel) const { return !Leaves::at(AXIS) || (pixel >= 0 && pixel < size); }

    // How many taps lie in the image, or else before the padding's end.
    DEVICE int count(bool with_padding) const {
        int found = 0;
        UNROLL for (int tap = 0; tap < Window::at(AXIS); tap++)
            found += with_padding ? !Leaves::at(AXIS) || pixel(tap) < end : has(pixel(tap));
        return found;
    }
};

// a / count, correctly rounded, for a whole number below 2^24. The quotient is never within 2^-45 of a tie.
struct Divider {
    float high, low;

    DEVICE Divider(float count) : high(1.f / count), low(fmaf(-high, count, 1.f) * high) {}
    DEVICE float operator()(float a) const { return fmaf(a, high, a * low); }
};

extern "C" __global__ void __launch_bounds__(THREADS) sliding_pool(const __grid_constant__ Args args) {
    await_inputs();
    const Index thread = thread_index(args);
    if (thread >= Work::product(args)) return;
    Index at[5];
    Work::split(args, thread, at);
    const Index top = at[2] *= ROWS;
    const int count = run_length<RUN, Channels>(args, at[4] *= RUN);
    const Reach<0> deep(args, at[1]);
    const Reach<1> down(args, top);
    const Reach<2> across(args, at[3]);

    // All loads come before any store, which the compiler could not tell apart from them. What lies outside the
    // image is read as a value that changes nothing: the lowest, or for a mean the offset.
    Pack<X::Element, RUN> nothing;
    UNROLL for (int i = 0; i < nothing.WORDS; i++) nothing.words[i] = NOTHING;
    const Index corner[5] = {at[0], deep.first, down.first, across.first, at[4]};
    const X::Bits* origin = X::address(args, corner);
    const int readable = run_length<RUN, ReadChannels>(args, at[4]);
    Pooled outputs[ROWS];
    UNROLL for (int y = 0; y < HEIGHT; y++) {
        Pooled line;
        UNROLL for (int i = 0; i < DEPTH * ACROSS; i++) {
            const Index z = deep.pixel(i / ACROSS), x = across.pixel(i % ACROSS);
            const Index step[5] = {0, z - deep.first, y, x - across.first, 0};
            auto run = nothing;
            if (deep.has(z) && down.has(down.first + y) && across.has(x))
                run = X::load_from<RUN>(args, origin + X::Strides::dot(args, step), readable);
            if (i) line.take(&run);
            else line = Pooled::of(run);
        }
        UNROLL for (int row = 0; row < ROWS; row++) {
            const int reach = y - row * Stride::at(1);
            if (reach == 0) outputs[row] = line;
            else if (reach > 0 && reach % Dilation::at(1) == 0 && reach / Dilation::at(1) < TAPS)
                outputs[row].take(line);
        }
    }

    Formula::Fixed<RUN> fixed;
    fixed.load(args, at, count);
    UNROLL for (int row = 0; row < ROWS; row++) {
        at[2] = top + row;
        if (!OutH::is_multiple(ROWS) && at[2] >= OutH::of(args)) return;
        Formula::Varying<RUN> varying;
        varying.load(args, at, count);
        Results<Formula, RUN> results;
        if constexpr (IS_COPY && Pooled::PAIRED) {
            const auto largest = outputs[row].largest();
            UNROLL for (int i = 0; i < results.WORDS; i++) results.words[i] = largest.words[i];
        } else {
            const int terms = deep.count(COUNT_PAD) * Reach<1>(args, at[2]).count(COUNT_PAD) * across.count(COUNT_PAD);
            const float divisor = maximum(terms, 1);
            const Divider divided(divisor);
            float values[RUN];
            UNROLL for (int i = 0; i < RUN; i++) {
                const float total = outputs[row].template get<float>(i, DEPTH * TAPS * ACROSS, OFFSET);
                values[i] = IS_MAX ? total : IS_BYTE<X::Element> ? divided(total) : total / divisor;
            }
            results = evaluate<Formula>(args, values, fixed, varying);
        }
        Formula::Y::store(args, at, results, run_length<RUN, StoredChannels>(args, at[4]));
    }
}
