# Naive and shared-memory matrix products, plain and with either side transposed, beside cuBLAS.
sizes:
  - m: {from: 16, to: 1024, times: 2 ** 0.5}
    n: m
    k: m
    form: &forms [nn, tn, nt]
  - m: &sides [16, 24, 32, 50, 64, 100, 128, 200, 256, 400, 512, 784, 1024, 1500, 2048]
    n: *sides
    k: *sides
    form: *forms
    sample: 110
where: m * n * k <= 2 ** 30
settings:
  threads: [64, 128, 256, 512, 1024]
  blocks: [64, 256, 1024, 4096]

inputs:
  a: ["k if form == 'tn' else m", "m if form == 'tn' else k"]
  b: ["n if form == 'nt' else k", "k if form == 'nt' else n"]
outputs:
  c: [m, n]
reference: "(a.T if form == 'tn' else a) @ (b.T if form == 'nt' else b)"
tolerance: 1e-4

source: matmul.cu
defines: {THREADS: threads}
grid: blocks
block: threads
variants:
  naive: {kernel: "naive_{form}", arguments: [a, b, c, m, n, k]}
  shared: {kernel: "shared_{form}", arguments: [a, b, c, m, n, k]}
  cublas: {call: "libraries.py:product", library: true}
