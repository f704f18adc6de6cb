from fake_gpu import launch


def gemm(transa, transb, a, b, out):
    launch("kernel", "sgemm", 2000)
    out[...] = (a.T if transa == "T" else a) @ (b.T if transb == "T" else b)
    return out
