// A warp's product on tensor cores: four sums += a[16, 2 runs] * transpose(b[8, 2 runs]).
//
// Requires: sm_80, and the macros LG_OPERANDS ("f16", "bf16" or "tf32") and LG_SHAPE to match.

LG_FN void lg_mma(f32* sums, const u32* a, u32 b0, u32 b1) {
  asm("mma.sync.aligned." LG_SHAPE ".row.col.f32." LG_OPERANDS "." LG_OPERANDS ".f32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
