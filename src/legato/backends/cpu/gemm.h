// A batched GEMM through a single-threaded BLAS. A unit is one tile of one result.
//
// The text before this defines T, the element type, and SCALAR(x), how the BLAS takes a T.
#include <string.h>

enum { ROW_MAJOR = 101, PLAIN = 111, TRANSPOSED = 112 };

typedef struct { idx offset, batch_stride, leading, transposed; } Matrix;

typedef struct {
  void (*gemm)(int, int, int, idx, idx, idx, typeof(SCALAR(*(T*)0)), const T*, idx, const T*, idx,
               typeof(SCALAR(*(T*)0)), T*, idx);
  void (*gemv)(int, int, idx, idx, typeof(SCALAR(*(T*)0)), const T*, idx, const T*, idx,
               typeof(SCALAR(*(T*)0)), T*, idx);
  idx m, n, k, tile_m, tile_n;
  Matrix a, b;
} Gemm;

void kernel(void** buffers, const Gemm* p, i32* error_flag, i32 check_id, idx begin, idx end) {
  const idx down = (p->m + p->tile_m - 1) / p->tile_m, across = (p->n + p->tile_n - 1) / p->tile_n;
  const idx lda = p->a.leading, ldb = p->b.leading, k = p->k;
  T one = {1}, zero = {0};
  for (idx unit = begin; unit < end; ++unit) {
    const idx batch = unit / across / down, row = unit / across % down * p->tile_m;
    const idx column = unit % across * p->tile_n;
    const idx m = lg_min(p->tile_m, p->m - row), n = lg_min(p->tile_n, p->n - column);
    const T* a = (T*)buffers[0] + p->a.offset + batch * p->a.batch_stride + row * (p->a.transposed ? 1 : lda);
    const T* b = (T*)buffers[1] + p->b.offset + batch * p->b.batch_stride + column * (p->b.transposed ? ldb : 1);
    T* c = (T*)buffers[2] + (batch * p->m + row) * p->n + column;

    if (m > 1 && k > 0) {
      p->gemm(ROW_MAJOR, p->a.transposed ? TRANSPOSED : PLAIN, p->b.transposed ? TRANSPOSED : PLAIN,
              m, n, k, SCALAR(one), a, lda, b, ldb, SCALAR(zero), c, p->n);
      continue;
    }
    for (idx i = 0; i < m; ++i) memset(c + i * p->n, 0, n * sizeof(T));
    if (k > 0)
      p->gemv(ROW_MAJOR, p->b.transposed ? PLAIN : TRANSPOSED, p->b.transposed ? n : k, p->b.transposed ? k : n,
              SCALAR(one), b, ldb, a, p->a.transposed ? lda : 1, SCALAR(one), c, 1);
  }
}
