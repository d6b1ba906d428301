// Flash-Decoding: split-KV attention for a few queries over many keys, on tensor cores or by FMA.
#pragma once
#include "attention/flash_decode_fma.cuh"
#include "attention/flash_decode_mma.cuh"

namespace lg::decode_attention {

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  if constexpr (Io::ON_TENSOR_CORES) run_mma(io, tile, smem);
  else run_fma(io, tile, smem);
}

}  // namespace lg::decode_attention
