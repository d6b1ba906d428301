// The element types of templates, as tags. f16 and bf16 are both u16, so they cannot tell one from the other.
#pragma once
#include "prelude.cuh"

// VEC elements make a vector of 16 bytes. PTX is the type of a tensor core's operand, and MMA_SHAPE
// the shape of the mma.sync that takes two vectors of K.
struct F16 {
  typedef f16 Element;
  static constexpr int VEC = 8;
  static constexpr char PTX[] = "f16", MMA_SHAPE[] = "m16n8k16";
  static LG_FN f32 widen(f16 x) { return lg_from_f16(x); }
  static LG_FN f16 narrow(f32 x) { return lg_to_f16(x); }
};

struct BF16 {
  typedef bf16 Element;
  static constexpr int VEC = 8;
  static constexpr char PTX[] = "bf16", MMA_SHAPE[] = "m16n8k16";
  static LG_FN f32 widen(bf16 x) { return lg_from_bf16(x); }
  static LG_FN bf16 narrow(f32 x) { return lg_to_bf16(x); }
};

struct F8_E4M3 {
  typedef f8_e4m3 Element;
  static constexpr int VEC = 16;
  static constexpr char PTX[] = "e4m3", MMA_SHAPE[] = "m16n8k32";
};

struct F32 {
  typedef f32 Element;
  static constexpr int VEC = 4;
  static constexpr char PTX[] = "tf32", MMA_SHAPE[] = "m16n8k8";
  static LG_FN f32 widen(f32 x) { return x; }
  static LG_FN f32 narrow(f32 x) { return x; }
};
