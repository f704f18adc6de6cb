// Row-major products c[m][n] = a b: plain (nn), with a stored transposed (tn), or b (nt).
//
// Blocks take the work in turns, so any number of them is right. THREADS is the block's size.

template <bool TRANSPOSED>
__device__ float element(const float* matrix, int rows, int columns, int row, int column) {
    return TRANSPOSED ? matrix[column * rows + row] : matrix[row * columns + column];
}

// A thread for each element of c, which reads its row and its column from global memory.
template <bool A_T, bool B_T>
__device__ void naive(const float* a, const float* b, float* c, int m, int n, int k) {
    for (int at = blockIdx.x * THREADS + threadIdx.x; at < m * n; at += gridDim.x * THREADS) {
        float sum = 0;
        for (int i = 0; i < k; ++i) {
            sum += element<A_T>(a, m, k, at / n, i) * element<B_T>(b, k, n, i, at % n);
        }
        c[at] = sum;
    }
}

// A block works on a tile of ROWS x COLUMNS elements of c, and goes through k in steps of DEPTH.
const int COLUMNS = THREADS >= 512 ? 32 : THREADS >= 128 ? 16 : 8;
const int ROWS = THREADS / COLUMNS;
const int DEPTH = 32;

// Neighbouring threads read neighbouring addresses, whichever way the matrix is stored. The tile
// has a spare column, so that writing down a column meets no bank twice.
template <bool TRANSPOSED, int HEIGHT, int WIDTH>
__device__ void stage(float (&tile)[HEIGHT][WIDTH + 1], const float* matrix, int rows, int columns,
                      int top, int left) {
#pragma unroll
    for (int first = 0; first < HEIGHT * WIDTH; first += THREADS) {
        const int at = first + threadIdx.x;
        const int y = TRANSPOSED ? at % HEIGHT : at / WIDTH;
        const int x = TRANSPOSED ? at / HEIGHT : at % WIDTH;
        const bool inside = top + y < rows && left + x < columns;
        tile[y][x] = inside ? element<TRANSPOSED>(matrix, rows, columns, top + y, left + x) : 0;
    }
}

template <bool A_T, bool B_T>
__device__ void shared(const float* a, const float* b, float* c, int m, int n, int k) {
    static_assert(ROWS * DEPTH % THREADS == 0 && DEPTH * COLUMNS % THREADS == 0,
                  "THREADS is a power of two up to 1024");
    __shared__ float a_tile[ROWS][DEPTH + 1], b_tile[DEPTH][COLUMNS + 1];
    const int y = threadIdx.x / COLUMNS, x = threadIdx.x % COLUMNS;
    const int across = (n + COLUMNS - 1) / COLUMNS, down = (m + ROWS - 1) / ROWS;
    for (int tile = blockIdx.x; tile < across * down; tile += gridDim.x) {
        const int top = tile / across * ROWS, left = tile % across * COLUMNS;
        float sum = 0;
        for (int start = 0; start < k; start += DEPTH) {
            stage<A_T, ROWS, DEPTH>(a_tile, a, m, k, top, start);
            stage<B_T, DEPTH, COLUMNS>(b_tile, b, k, n, start, left);
            __syncthreads();
#pragma unroll
            for (int i = 0; i < DEPTH; ++i) sum += a_tile[y][i] * b_tile[i][x];
            __syncthreads();
        }
        if (top + y < m && left + x < n) c[(top + y) * n + left + x] = sum;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
naive_nn(const float* a, const float* b, float* c, int m, int n, int k) {
    naive<false, false>(a, b, c, m, n, k);
}

extern "C" __global__ void __launch_bounds__(THREADS)
naive_tn(const float* a, const float* b, float* c, int m, int n, int k) {
    naive<true, false>(a, b, c, m, n, k);
}

extern "C" __global__ void __launch_bounds__(THREADS)
naive_nt(const float* a, const float* b, float* c, int m, int n, int k) {
    naive<false, true>(a, b, c, m, n, k);
}

extern "C" __global__ void __launch_bounds__(THREADS)
shared_nn(const float* a, const float* b, float* c, int m, int n, int k) {
    shared<false, false>(a, b, c, m, n, k);
}

extern "C" __global__ void __launch_bounds__(THREADS)
shared_tn(const float* a, const float* b, float* c, int m, int n, int k) {
    shared<true, false>(a, b, c, m, n, k);
}

extern "C" __global__ void __launch_bounds__(THREADS)
shared_nt(const float* a, const float* b, float* c, int m, int n, int k) {
    shared<false, true>(a, b, c, m, n, k);
}
