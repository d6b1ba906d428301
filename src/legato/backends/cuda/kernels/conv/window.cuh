// Implicit-GEMM convolution, fprop or dgrad, that loads each input once for all its taps.
//
// A window is 64 channels of the inputs that a tile's rows meet, and TMA fills in the padding. A tap is a
// shift of its rows, which wgmma can make since the swizzle goes by the address. With a stride there is a
// window for each set of taps that meet the same inputs. A tile of a dgrad has one phase.
//
// Every problem is given two spatial axes. In a PLANE, a tile is HEIGHT lines of WIDTH results. They are
// PITCH rows apart, as the lines of the window are, and the rows between them are not stored.
//
// If all the phases have as many taps, they may be MEMBERS of one tile instead. The taps are then described
// as those of a dgrad with no stride, whose results are MEMBERS each, less the first SKIPPED of all. The
// columns go by phase and then channel, or the other way if the result lies ACROSS.
//
// The kernel is persistent and warp-specialised. A block has two TEAMS that work apart, so that one's epilogue
// overlaps another's MMAs. In a team, one warp loads windows and one filters, each into a ring, and two
// warpgroups multiply 64 rows of each of SLABS by N output channels. The last warpgroup has the producers.
// RESIDENT filters fill their ring once, and serve all the tiles of a team.
//
// Requires: sm_90a, fp16 or bf16, and with several groups a multiple of 16 channels in each.
#pragma once
#include "common/tiles_wgmma.cuh"
#include "common/tma.cuh"
#include "conv/phases.cuh"

namespace lg::conv_window {

constexpr int TEAMS = 2, CONSUMERS = 2, ATOM = 64, SLAB = 64 * CONSUMERS, TEAM_THREADS = 128 * CONSUMERS;

// The windows of a tile along one axis. The taps of each are APART, and shift it by SHIFT places.
template <int TAPS, int STRIDE, int DILATION, int BEFORE, bool TRANSPOSED>
struct Axis : PhaseTaps<TAPS, STRIDE, DILATION, BEFORE, TRANSPOSED> {
  typedef PhaseTaps<TAPS, STRIDE, DILATION, BEFORE, TRANSPOSED> Taps;
  static constexpr int APART = STRIDE / gcd(STRIDE, DILATION), GAP = DILATION / gcd(STRIDE, DILATION);
  static constexpr int REACH = (TAPS - 1) / APART * GAP, FIRST_SHIFT = TRANSPOSED ? REACH : 0, SHIFT = TRANSPOSED ? -GAP : GAP;
  // The tile's first result, among those of its phase.
  idx cell;

  LG_FN Axis(uidx number) : Taps(number) {}
  // The first taps of the windows run from `first` to this.
  LG_FN int end() const { return TRANSPOSED ? this->first + (this->count > 0) : APART < TAPS ? APART : TAPS; }
  LG_FN idx window_start(int tap) const { return cell * Taps::SCALE + this->offset + (TRANSPOSED ? -REACH : tap * DILATION); }
};

// A tile, and the order of its steps.
template <class Io>
struct Work {
  typedef Axis<Io::TAPS0, Io::STRIDE0, Io::DILATION0, Io::BEFORE0, Io::TRANSPOSED> Down;
  typedef Axis<Io::TAPS1, Io::STRIDE1, Io::DILATION1, Io::BEFORE1, Io::TRANSPOSED> Along;
  static constexpr int CHANNELS = Io::N / Io::MEMBERS, ABREAST = (Io::OUT_CHANNELS + CHANNELS - 1) / CHANNELS;
  static constexpr int PHASES = Down::PHASES * Along::PHASES, SPREAD = Along::PHASES * Io::MEMBERS;
  Down down;
  Along along;
  idx image, group, left;

  // Phases may differ in their taps, so each team's move on by one from each tile to its next.
  static LG_FN uidx phase(const Io& io, uidx tile) { return tile + tile / PHASES * PHASES / (TEAMS * (uidx)io.blocks()); }

  LG_FN Work(const Io& io, uidx tile) : down(phase(io, tile) / Along::PHASES), along(phase(io, tile)) {
    const uidx wide = (uidx)(io.count1() + Io::SKIPPED + SPREAD * Io::WIDTH - 1) / (SPREAD * Io::WIDTH);
    const uidx high = (Down::cells(io.count0()) + Io::HEIGHT - 1) / Io::HEIGHT;
    const uidx mn = tile / PHASES, m = mn / (ABREAST * Io::GROUPS);
    group = mn / ABREAST % Io::GROUPS, left = group * Io::OUT_CHANNELS + mn % ABREAST * CHANNELS;
    along.cell = m % wide * Io::WIDTH, down.cell = m / wide % high * Io::HEIGHT, image = m / wide / high;
  }

  // Calls body(first tap down, first tap along) for each window of a chunk of channels.
  template <class Body>
  LG_FN void each_window(Body body) const {
#pragma unroll 1
    for (int i = down.first; i < down.end(); ++i)
#pragma unroll 1
      for (int j = along.first; j < along.end(); ++j) body(i, j);
  }

  // Calls body(tap down, tap along, shift in rows) for each tap of that window.
  template <class Body>
  static LG_FN void each_tap(int first0, int first1, Body body) {
#pragma unroll 1
    for (int i = first0, line = Down::FIRST_SHIFT; i < Io::TAPS0; i += Down::APART, line += Down::SHIFT)
#pragma unroll 1
      for (int j = first1, row = line * Io::PITCH + Along::FIRST_SHIFT; j < Io::TAPS1; j += Along::APART, row += Along::SHIFT) body(i, j, row);
  }
};

template <int STAGES>
struct Ring {
  Mbarrier full;
  RingPosition<STAGES> at;

  LG_FN Mbarrier empty(int stage) const { return full[STAGES + stage]; }
  LG_FN void init() const {
    for (int stage = 0; stage < STAGES; ++stage) full[stage].init(1), empty(stage).init(4 * CONSUMERS);
  }
  // For the producer: waits until the stage is free, and gives the barrier for its bytes.
  LG_FN Mbarrier acquire(u32 bytes) const {
    empty(at.stage).wait(at.parity ^ 1);
    full[at.stage].arrive_expect(bytes);
    return full[at.stage];
  }
};

// Calls put(row, column, pair) for a thread's accumulators of a pass, which is a slab's SLICE columns. The places count
// from the thread's first. The loop of passes stays rolled, as an epilogue may be long, but registers need constant indices.
template <class Io, class Put>
LG_FN void each_pair(const f32 (&acc)[Io::SLABS][Io::N / 2], int pass, Put put) {
  constexpr int SLICES = Io::N / Io::SLICE;
#pragma unroll
  for (int known = 0; known < Io::SLABS * SLICES; ++known)
    if (known == pass) {
#pragma unroll
      for (int i = 0; i < Io::SLICE / 2; i += 2) put(i / 2 % 2 * 8, i / 4 * 8, &acc[known / SLICES][known % SLICES * Io::SLICE / 2 + i]);
    }
}

// Stores a team's accumulators, a slab's SLICE columns at a time. They pass through `staging`, so that a
// thread has neighbouring elements: of a row of its own warp, or of a column if the result lies across.
template <class Io>
LG_FN void store(const Io& io, const Work<Io>& work, const f32 (&acc)[Io::SLABS][Io::N / 2], f32* staging) {
  typedef typename Io::Out0 Out;
  constexpr bool ACROSS = Io::ACROSS;
  constexpr int SLICE = Io::SLICE, SLICES = Io::N / SLICE, WIDTH = Out::WIDTH, ITEMS = SLICE / 2 / WIDTH, MEMBERS = Io::MEMBERS;
  constexpr int VECS = (ACROSS ? SLAB * MEMBERS : SLICE) / WIDTH, PITCH = ACROSS ? SLAB + 4 : SLICE + 4, CHANNELS = Work<Io>::CHANNELS;
  constexpr int BATCH = ITEMS <= 8 ? ITEMS : ITEMS % 5 ? ITEMS / 2 : 5;
  // If a thread's items have one place in their lines, those are APART. Across, a batch is then stored whole or not at all.
  constexpr int SHARERS = ACROSS ? TEAM_THREADS : 32, APART = SHARERS % VECS ? 0 : SHARERS / VECS;
  constexpr bool TOGETHER = ACROSS && APART && Io::OUT_CHANNELS % (BATCH * (APART ? APART : 1)) == 0;
  const u32 thread = ACROSS ? threadIdx.x % TEAM_THREADS : threadIdx.x % TEAM_THREADS / 32 * ITEMS * 32 + threadIdx.x % 32;
  const u32 my_row = threadIdx.x / 128 % CONSUMERS * 64 + lg_my_row();
  const auto barrier = [&] {
    if (ACROSS) lg_named_barrier<TEAM_THREADS>(1 + threadIdx.x / TEAM_THREADS);
    else __syncwarp();
  };
  const u32 mine = lg_shared_address((char*)staging, 4 * (ACROSS ? lg_my_column() * PITCH + my_row : my_row * PITCH + lg_my_column()));
  const idx right = (work.group + 1) * Io::OUT_CHANNELS;

#pragma unroll 1
  for (int pass = 0; pass < Io::SLABS * SLICES; ++pass) {
    struct Item {
      u32 line, along;
      bool live;
      idx a, b, c;
    };
    const auto locate = [&](int i) -> Item {
      const u32 at = thread + i * SHARERS, line = APART ? thread / VECS + i * APART : at / VECS;
      const u32 along = (APART ? threadIdx.x : at) % VECS * WIDTH, column = pass % SLICES * SLICE + along;
      const u32 row = pass / SLICES * SLAB + (ACROSS ? along / MEMBERS : line);
      const u32 h = Io::PLANE ? row / Io::PITCH : 0, w = row - h * Io::PITCH;
      const int member = MEMBERS == 1 ? 0 : ACROSS ? along % MEMBERS : column / CHANNELS;
      const uidx y = (work.down.cell + h) * Work<Io>::Down::PHASES + work.down.phase;
      const uidx x = (work.along.cell + w) * Work<Io>::SPREAD + work.along.phase + member - Io::SKIPPED;
      const uidx channel = work.left + (ACROSS ? pass % SLICES * (SLICE / MEMBERS) + line : MEMBERS > 1 ? column % CHANNELS : column);
      const bool has_place = x < (uidx)io.count1() && (!Io::PLANE || (w < Io::WIDTH && h < Io::HEIGHT && y < (uidx)io.count0()));
      const bool has_channel = Io::OUT_CHANNELS % CHANNELS == 0 || channel < right;
      const uidx a = has_place ? y : 0, b = has_place ? x : 0, c = has_channel ? channel : 0;
      if (ACROSS) return {line, along, has_place && has_channel, (idx)c, (idx)a, (idx)(b / WIDTH)};
      return {line, along, has_place && has_channel, (idx)a, (idx)b, (idx)(c / WIDTH)};
    };
    const auto item = [&](int base, int i) {
      Item at = locate(TOGETHER ? base : base + i);
      if (TOGETHER) at.line += i * APART, at.a += i * APART;
      return at;
    };
    Out held[BATCH];
    const auto fetch = [&](int base) {
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const Item at = item(base, i);
        io.fetch_early(held[i], work.image, at.a, at.b, at.c), io.fetch(held[i], work.image, at.a, at.b, at.c);
      }
    };
    fetch(0);
    barrier();
    each_pair<Io>(acc, pass, [&](int row, int column, const f32* pair) {
      if (ACROSS)
        asm volatile("st.shared.f32 [%0], %1; st.shared.f32 [%0+%3], %2;" ::"r"(mine + 4 * (column * PITCH + row)), "f"(pair[0]),
                     "f"(pair[1]), "n"(4 * PITCH) : "memory");
      else
        asm volatile("st.shared.v2.f32 [%0], {%1,%2};" ::"r"(mine + 4 * (row * PITCH + column)), "f"(pair[0]), "f"(pair[1]) : "memory");
    });
    barrier();
#pragma unroll(BATCH == 8 ? 2 : 1)
    for (int base = 0; base < ITEMS; base += BATCH) {
      if (base) fetch(base);
      Pack<f32, WIDTH> values[BATCH];
      const auto read = [&](int i) {
        const Item at = item(base, i);
        if constexpr (ACROSS && MEMBERS > 1) {
#pragma unroll
          for (int e = 0; e < WIDTH; ++e)
            values[i].at[e] = staging[(at.line * MEMBERS + (at.along + e) % MEMBERS) * PITCH + (at.along + e) / MEMBERS];
        } else {
          values[i] = lg_load<f32, WIDTH>(staging + at.line * PITCH + at.along);
        }
      };
      if (TOGETHER && !item(base, 0).live) continue;
      // Narrow items are all read first, or each would wait for its own behind a branch.
      constexpr bool READ_FIRST = WIDTH <= 2;
#pragma unroll
      for (int i = 0; i < BATCH * READ_FIRST; ++i) read(i);
#pragma unroll
      for (int i = 0; i < BATCH * READ_FIRST; ++i) lg_fence_regs(values[i].at);
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (!READ_FIRST) read(i);
        if (const Item at = item(base, i); TOGETHER || at.live) io.store(held[i], work.image, at.a, at.b, at.c, values[i].at);
      }
    }
  }
}

template <class Io>
LG_FN void run(const Io io, u32 block, char* smem) {
  typedef Work<Io> Job;
  typedef typename Io::Mma Mma;
  constexpr int N = Io::N, WINDOW_BYTES = Io::WINDOW_ROWS * 128, FILTER_BYTES = N * 128, CHUNKS = (Io::CHANNELS + ATOM - 1) / ATOM;
  constexpr int FILTERS = Io::WINDOW_STAGES * WINDOW_BYTES, STAGING = FILTERS + Io::STAGES * FILTER_BYTES;
  constexpr int TEAM_BYTES = STAGING + CONSUMERS * Io::STAGING_BYTES, TEAM_BARRIERS = 2 * (Io::WINDOW_STAGES + Io::STAGES);
  const int warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0), warpgroup = warp / 4 % CONSUMERS;
  const bool produces = warp >= 4 * CONSUMERS * TEAMS;
  const int team = produces ? warp % 4 / 2 : warp / (4 * CONSUMERS);
  const Mbarrier barriers = Mbarrier{lg_shared_address(smem, TEAMS * TEAM_BYTES)}[team * TEAM_BARRIERS];
  const idx first_tile = team * io.blocks() + block, tiles_apart = TEAMS * io.blocks();
  smem += team * TEAM_BYTES;
  Ring<Io::WINDOW_STAGES> windows{barriers};
  Ring<Io::STAGES> filters{barriers[2 * Io::WINDOW_STAGES]};
  if (!produces && threadIdx.x % TEAM_THREADS == 0) windows.init(), filters.init(), lg_mbarrier_init_fence();
  __syncthreads();

  if (produces) {
    lg_setmaxnreg_dec<Io::PRODUCER_REGISTERS>();
    if (warp % 2 == 0 && lg_elect_one()) {
      lg_prefetch_tensor_map(io.x_map());
      lg_grid_dep_wait();
      for (idx tile = first_tile; tile < io.tiles(); tile += tiles_apart) {
        const Job work(io, tile);
#pragma unroll 1
        for (int chunk = 0; chunk < CHUNKS; ++chunk)
          work.each_window([&](int i, int j) {
            const Mbarrier full = windows.acquire(Io::BOXES * Io::BOX_ROWS * 128);
            const idx start = work.along.window_start(j), channel = work.group * Io::CHANNELS + chunk * ATOM;
#pragma unroll 1
            for (int row = 0; row < Io::BOXES * Io::BOX_ROWS; row += Io::BOX_ROWS) {
              const TmaTarget to{lg_shared_address(smem, windows.at.stage * WINDOW_BYTES + row * 128), full};
              if constexpr (Io::PLANE) io.x(to, work.image, work.down.window_start(i), start, channel);
              else io.x(to, work.image, start + row * Job::Along::SCALE, channel);
            }
            windows.at.advance();
          });
      }
    } else if (warp % 2 == 1 && lg_elect_one()) {
      lg_prefetch_tensor_map(io.w_map());
      if (!Io::INVARIANT) lg_grid_dep_wait();
      for (idx tile = first_tile; tile < io.tiles(); tile += tiles_apart) {
        const Job work(io, tile);
#pragma unroll 1
        for (int chunk = 0; chunk < CHUNKS; ++chunk)
          work.each_window([&](int first0, int first1) {
            Job::each_tap(first0, first1, [&](int i, int j, int) {
              const Mbarrier full = filters.acquire(FILTER_BYTES);
#pragma unroll
              for (int member = 0; member < (Io::ACROSS ? 1 : Io::MEMBERS); ++member) {
                const TmaTarget to{lg_shared_address(smem, FILTERS + filters.at.stage * FILTER_BYTES + member * Job::CHANNELS * 128), full};
                if constexpr (Io::PLANE) io.w(to, work.left, i, j, chunk * ATOM);
                else io.w(to, work.left, j * Io::MEMBERS + member, chunk * ATOM);
              }
              filters.at.advance();
            });
          });
        if (Io::RESIDENT) break;
      }
    }
  } else {
    lg_setmaxnreg_inc<Io::CONSUMER_REGISTERS>();
    lg_grid_dep_wait();
    for (idx tile = first_tile; tile < io.tiles(); tile += tiles_apart) {
      const Job work(io, tile);
      f32 acc[Io::SLABS][N / 2] = {};
      // The stages that the MMAs still under way are reading, or -1.
      int busy_window = -1, busy_filter = -1;
      const auto release = [&] {
        if (threadIdx.x % 32 == 0 && busy_window >= 0) windows.empty(busy_window).arrive();
        if (threadIdx.x % 32 == 0 && busy_filter >= 0 && !Io::RESIDENT) filters.empty(busy_filter).arrive();
        busy_window = -1;
      };
#pragma unroll
      for (auto& slab : acc) lg_fence_regs(slab);
      // The whole chunks of channels, and then the rest.
      constexpr int REST = Io::CHANNELS % ATOM;
#pragma unroll
      for (int rest = 0; rest < 2; ++rest)
#pragma unroll 1
        for (int chunk = 0; chunk < (rest ? REST > 0 : Io::CHANNELS / ATOM); ++chunk)
          work.each_window([&](int first0, int first1) {
            const Tile<Mma, 64> window{smem, (int)windows.at.stage * WINDOW_BYTES + warpgroup * 64 * 128};
            windows.full[windows.at.stage].wait(windows.at.parity);
            Job::each_tap(first0, first1, [&](int, int, int row) {
              const Tile<Mma, N> filter{smem, FILTERS + (int)filters.at.stage * FILTER_BYTES};
              filters.full[filters.at.stage].wait(Io::RESIDENT ? 0 : filters.at.parity);
              lg_wgmma_fence<Mma>();
#pragma unroll
              for (int slab = 0; slab < Io::SLABS; ++slab)
                if (rest) lg_mma_ABt<REST>(acc[slab], window.from_row(row + SLAB * slab), filter, true);
                else lg_mma_ABt<ATOM>(acc[slab], window.from_row(row + SLAB * slab), filter, true);
              lg_wgmma_commit<Mma>();
              lg_wgmma_wait<Mma, 1>();
              release();
              busy_filter = filters.at.stage, filters.at.advance();
            });
            busy_window = windows.at.stage, windows.at.advance();
          });
      lg_wgmma_wait<Mma>();
#pragma unroll
      for (auto& slab : acc) lg_fence_regs(slab);
      release();
      store(io, work, acc, (f32*)(smem + STAGING));
    }
  }
}

}  // namespace lg::conv_window
