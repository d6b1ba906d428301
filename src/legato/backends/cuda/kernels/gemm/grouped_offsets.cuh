// From sorted groups: where each starts, and a table of tiles, each of up to io.tile_rows() rows of one group.
//
// An entry is the group, its first row and the count of rows, and those left over have no rows. One block does it all, with a
// thread for a group, which finds its rows by binary search.
#pragma once
#include "scan_sort/keys.cuh"

namespace lg::group_offsets {

template <class Io>
LG_FN void run(const Io io, u32, char* smem) {
  constexpr int THREADS = Io::THREADS, GROUPS = Io::GROUPS;
  const i32 tile_rows = io.tile_rows();
  u32* const totals = (u32*)smem;
  lg_grid_dep_wait();
  idx placed = 0;
  for (u32 group = threadIdx.x; group < GROUPS + threadIdx.x; group += THREADS) {
    i32 ends[2] = {};
    for (u32 step = io.rows() ? 1u << (31 - __clz((u32)io.rows())) : 0; step; step /= 2) {
      u32 keys[2][1];
#pragma unroll
      for (int i = 0; i < 2; ++i) io.load(lg_min(ends[i] + step, io.rows()) - 1, keys[i]);
#pragma unroll
      for (int i = 0; i < 2; ++i) ends[i] += ends[i] + step <= io.rows() && keys[i][0] < group + i ? step : 0;
    }
    const u32 tiles = (ends[1] - ends[0] + tile_rows - 1) / tile_rows, through = radix::lg_warp_prefix_sum(tiles);
    __syncthreads();
    if (threadIdx.x % 32 == 31) totals[threadIdx.x / 32] = through;
    __syncthreads();
    idx tile = placed + through - tiles;
#pragma unroll
    for (int warp = 0; warp < THREADS / 32; ++warp) tile += warp < threadIdx.x / 32 ? totals[warp] : 0, placed += totals[warp];
    if (group < GROUPS) io.store_offset(group, ends[0]);
    for (i32 first = ends[0]; first < ends[1]; first += tile_rows) io.store_tile(tile++, 0, {(i32)group, first, min(tile_rows, ends[1] - first), 0});
  }
  for (idx tile = placed + threadIdx.x; tile < io.tiles(); tile += THREADS) io.store_tile(tile, 0, {0, 0, 0, 0});
}

}  // namespace lg::group_offsets
