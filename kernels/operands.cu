// Random operands, and a check of a convolution's result against its definition.
//
// Every integer argument is 64 bits wide, and no header is needed: NVRTC compiles this alone.

typedef long long i64;
typedef unsigned long long u64;

enum { FLOAT32 = 0, FLOAT16 = 1, BFLOAT16 = 2 };
enum { FWD = 0, DGRAD = 1, WGRAD = 2 };
const int THREADS = 256;
const float GUARD = 1024;  // The value of the THREADS elements that follow a result.

__device__ u64 scramble(u64 x) {
    x = (x + 1) * 0x9E3779B97F4A7C15ull;
    x = (x ^ (x >> 31)) * 0xD6E8FEB86659FD93ull;
    return x ^ (x >> 32);
}

__device__ float load(const void* data, i64 type, i64 i) {
    if (type == FLOAT32) return ((const float*)data)[i];
    const unsigned short bits = ((const unsigned short*)data)[i];
    if (type == BFLOAT16) return __uint_as_float((unsigned)bits << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ void store(void* data, i64 type, i64 i, float value) {
    if (type == FLOAT32) {
        ((float*)data)[i] = value;
        return;
    }
    unsigned short bits = __float_as_uint(value) >> 16;
    if (type == FLOAT16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    ((unsigned short*)data)[i] = bits;
}

// Sums two values over the block. Only thread 0 gets the result.
__device__ float2 block_sum(float first, float second) {
    __shared__ float2 sums[THREADS];
    sums[threadIdx.x] = make_float2(first, second);
    for (int half = THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) {
            sums[threadIdx.x].x += sums[threadIdx.x + half].x;
            sums[threadIdx.x].y += sums[threadIdx.x + half].y;
        }
    }
    return sums[threadIdx.x];
}

// Returns a sample's offset in a result of `count` elements: both ends, then random ones.
__device__ i64 sample_offset(i64 sample, i64 count) {
    return sample == 0 ? 0 : sample == 1 ? count - 1 : scramble(sample) % count;
}

// A packed 5D tensor: outer (batch or filter), channel, and three spatial axes.
struct Shape {
    i64 channels, size[3];
    bool channels_last;

    __device__ i64 positions() const { return size[0] * size[1] * size[2]; }

    __device__ i64 offset(i64 outer, i64 channel, const i64* coords) const {
        const i64 position = (coords[0] * size[1] + coords[1]) * size[2] + coords[2];
        return channels_last ? (outer * positions() + position) * channels + channel
                             : (outer * channels + channel) * positions() + position;
    }

    __device__ void locate(i64 offset, i64& outer, i64& channel, i64* coords) const {
        outer = offset / (channels * positions());
        channel = channels_last ? offset % channels : offset / positions() % channels;
        const i64 position = (channels_last ? offset / channels : offset) % positions();
        coords[0] = position / (size[1] * size[2]);
        coords[1] = position / size[2] % size[1];
        coords[2] = position % size[2];
    }
};

// Fills a tensor with uniform random values in [-1, 1).
extern "C" __global__ void seer_fill(void* data, i64 type, i64 count, i64 seed) {
    const i64 step = (i64)gridDim.x * blockDim.x;
    for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += step)
        store(data, type, i, (scramble(i + (seed << 40)) >> 40) / 8388608.0f - 1.0f);
}

// Computes sampled elements of the result by split-K. Block (sample, split) sums its slice of the
// element's `terms` products, and their squares, which give the scale of the rounding errors.
extern "C" __global__ void seer_reference(
    const void* x, const void* w, const void* y, float2* partial, i64 type, i64 pass,
    i64 channels_last, i64 count, i64 terms, i64 c, i64 k, i64 groups,
    i64 x0, i64 x1, i64 x2, i64 w0, i64 w1, i64 w2, i64 y0, i64 y1, i64 y2,
    i64 stride0, i64 stride1, i64 stride2, i64 pad0, i64 pad1, i64 pad2,
    i64 dilation0, i64 dilation1, i64 dilation2) {
    const bool last = channels_last;
    const i64 group_c = c / groups, group_k = k / groups;
    const Shape input{c, {x0, x1, x2}, last}, filter{group_c, {w0, w1, w2}, last},
        output{k, {y0, y1, y2}, last};
    const i64 stride[] = {stride0, stride1, stride2}, pad[] = {pad0, pad1, pad2},
              dilation[] = {dilation0, dilation1, dilation2};
    const Shape result = pass == FWD ? output : pass == DGRAD ? input : filter;
    const Shape summed = pass == WGRAD ? output : filter;
    // A term is a channel (or an image of the batch) and a position in `summed`.
    const Shape term_shape{1, {summed.size[0], summed.size[1], summed.size[2]}, false};

    i64 outer, channel, coords[3];
    result.locate(sample_offset(blockIdx.x, count), outer, channel, coords);
    float sum = 0, squares = 0;
    for (i64 term = (i64)blockIdx.y * THREADS + threadIdx.x; term < terms;
         term += (i64)gridDim.y * THREADS) {
        i64 index, unused, step[3], other[3];
        term_shape.locate(term, index, unused, step);
        bool inside = true;
        for (int axis = 0; axis < 3; axis++) {
            if (pass == DGRAD) {
                const i64 reach = coords[axis] + pad[axis] - step[axis] * dilation[axis];
                other[axis] = reach / stride[axis];
                inside &= reach >= 0 && reach % stride[axis] == 0 &&
                          other[axis] < output.size[axis];
            } else {
                const i64 position = pass == FWD ? coords[axis] : step[axis];
                const i64 tap = pass == FWD ? step[axis] : coords[axis];
                other[axis] = position * stride[axis] + tap * dilation[axis] - pad[axis];
                inside &= other[axis] >= 0 && other[axis] < input.size[axis];
            }
        }
        if (!inside) continue;
        float product;
        if (pass == FWD) {
            const i64 from = channel / group_k * group_c + index;
            product = load(x, type, input.offset(outer, from, other)) *
                      load(w, type, filter.offset(channel, index, step));
        } else if (pass == DGRAD) {
            const i64 to = channel / group_c * group_k + index;
            product = load(y, type, output.offset(outer, to, other)) *
                      load(w, type, filter.offset(to, channel % group_c, step));
        } else {
            const i64 from = outer / group_k * group_c + channel;
            product = load(x, type, input.offset(index, from, other)) *
                      load(y, type, output.offset(index, outer, step));
        }
        sum += product;
        squares += product * product;
    }
    const float2 total = block_sum(sum, squares);
    if (threadIdx.x == 0) partial[blockIdx.x * gridDim.y + blockIdx.y] = total;
}

// Sets the sampled elements to NaN, so that a call which leaves one unwritten fails the check.
// So does a call that writes past the result.
extern "C" __global__ void seer_poison(void* result, i64 type, i64 count, i64 samples) {
    store(result, type, count + threadIdx.x, GUARD);
    if (threadIdx.x < samples)
        store(result, type, sample_offset(threadIdx.x, count), __uint_as_float(0x7FC00000));
}

// Computes, in one block, the RMS error of the sampled elements relative to their expected scale.
extern "C" __global__ void seer_compare(const void* result, i64 type, i64 count, i64 samples,
                                        const float2* partial, i64 split_k, float* error) {
    float difference = 0, squares = 0;
    if (threadIdx.x < samples) {
        difference = load(result, type, sample_offset(threadIdx.x, count));
        for (i64 split = 0; split < split_k; split++) {
            difference -= partial[threadIdx.x * split_k + split].x;
            squares += partial[threadIdx.x * split_k + split].y;
        }
    }
    if (load(result, type, count + threadIdx.x) != GUARD) difference = __uint_as_float(0x7FC00000);
    const float2 total = block_sum(difference * difference, squares);
    // The floor, about one product's size, is for results that are all zero, as in padding.
    if (threadIdx.x == 0) *error = sqrtf(total.x / fmaxf(total.y, 0.1f));
}
