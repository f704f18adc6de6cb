// A square convolution with stride 1 that keeps the image's size: y[n][k] from x[n][c], w[k][c].
//
// im2col spreads the input into a matrix, matmul.cu multiplies the filters with it, and `regroup`
// puts the batch first again.

#define FOR_EACH(at, count) \
    for (int at = blockIdx.x * blockDim.x + threadIdx.x; at < (count); at += gridDim.x * blockDim.x)

__device__ float padded(const float* plane, int size, int row, int column) {
    return row >= 0 && row < size && column >= 0 && column < size ? plane[row * size + column] : 0;
}

// A thread for each element of y. The filter's side is a template, so that its loops unroll.
template <int R>
__global__ void direct(const float* x, const float* w, float* y, int n, int c, int k, int size) {
    const int area = size * size;
    FOR_EACH(at, n * k * area) {
        const int top = at % area / size - R / 2, left = at % size - R / 2;
        const float* plane = x + at / area / k * c * area;
        const float* taps = w + at / area % k * c * R * R;
        float sum = 0;
        for (int channel = 0; channel < c; ++channel, plane += area, taps += R * R) {
#pragma unroll
            for (int tap = 0; tap < R * R; ++tap) {
                sum += taps[tap] * padded(plane, size, top + tap / R, left + tap % R);
            }
        }
        y[at] = sum;
    }
}

// patches[c][r][r][n][size][size]
extern "C" __global__ void im2col(const float* x, float* patches, int n, int c, int size, int r) {
    const int area = size * size;
    FOR_EACH(at, c * r * r * n * area) {
        const int image = at / area % n, tap = at / area / n % (r * r);
        const int channel = at / area / n / (r * r);
        patches[at] = padded(x + (image * c + channel) * area, size,
                             at % area / size + tap / r - r / 2, at % size + tap % r - r / 2);
    }
}

// From product[k][n] to y[n][k].
extern "C" __global__ void regroup(const float* product, float* y, int n, int k, int size) {
    const int area = size * size;
    FOR_EACH(at, n * k * area) {
        y[at] = product[(at / area % k * n + at / area / k) * area + at % area];
    }
}
