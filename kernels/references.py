"""What the examples must compute, in NumPy on the host."""

import numpy as np


def convolution(x, w, size, r):
    padded = np.pad(x, [(0, 0), (0, 0), (r // 2, r // 2), (r // 2, r // 2)])
    taps = ((row, column) for row in range(r) for column in range(r))
    y = sum(
        np.tensordot(w[:, :, i, j], padded[:, :, i : i + size, j : j + size], (1, 1))
        for i, j in taps
    )
    return np.ascontiguousarray(y.swapaxes(0, 1))


def dense_step(x, labels, w1, b1, w2, b2):
    h = np.tanh(x @ w1 + b1)
    p = np.exp(h @ w2 + b2)
    p /= p.sum(axis=1, keepdims=True)
    dz = p - np.eye(len(b2), dtype=p.dtype)[labels]
    dh = dz @ w2.T * (1 - h * h)
    return {"p": p, "dw1": x.T @ dh, "db1": dh.sum(axis=0), "dw2": h.T @ dz, "db2": dz.sum(axis=0)}
