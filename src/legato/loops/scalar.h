// Types and scalar functions that generated code uses, in the common ground of C and CUDA C++.
// A backend's prelude defines LG_FN, LG_UNROLL, LG_NAN, LG_INFINITY, idx and uidx before this text, and
// after it lg_from_* and lg_to_* for each narrow float, and for f16 and bf16 lg_add_*, lg_subtract_* and lg_multiply_*.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
// A narrow float is held as its bits.
typedef u8 f8_e4m3;
typedef u8 f8_e5m2;
typedef u16 f16;
typedef u16 bf16;
typedef struct __attribute__((aligned(8))) { f32 re, im; } c64;
typedef struct __attribute__((aligned(16))) { f64 re, im; } c128;

LG_FN c64 lg_c64(f32 re, f32 im) { c64 z = {re, im}; return z; }
LG_FN c128 lg_c128(f64 re, f64 im) { c128 z = {re, im}; return z; }

// Defines a half operation by way of f32, where the hardware has none of its own.
#define LG_HALF_BY_F32(type, name, op) \
  LG_FN type lg_##name##_##type(type a, type b) { return lg_to_##type(lg_from_##type(a) op lg_from_##type(b)); }

LG_FN u32 lg_bits_of_f32(f32 x) { union { f32 f; u32 u; } v; v.f = x; return v.u; }
LG_FN u64 lg_bits_of_f64(f64 x) { union { f64 f; u64 u; } v; v.f = x; return v.u; }
LG_FN f32 lg_f32_of_bits(u32 x) { union { f32 f; u32 u; } v; v.u = x; return v.f; }
LG_FN f64 lg_f64_of_bits(u64 x) { union { f64 f; u64 u; } v; v.u = x; return v.f; }

// |x| rounded to a float of `mantissa` bits and the exponent bias `bias`. The code grows on past the largest.
LG_FN u32 lg_float8_magnitude(f32 x, int mantissa, int bias) {
  const u32 rest = lg_bits_of_f32(x) & 0x7fffffff, dropped = 23 - mantissa;
  // Floats next to this are as far apart as the subnormals, so the addition does the rounding.
  const u32 anchor = (128 - bias + dropped) << 23;
  const u32 subnormal = lg_bits_of_f32(lg_f32_of_bits(rest) + lg_f32_of_bits(anchor)) - anchor;
  const u32 normal = (rest - ((127u - bias) << 23) + (1u << (dropped - 1)) - 1 + (rest >> dropped & 1)) >> dropped;
  return rest < (128u - bias) << 23 ? subnormal : normal;
}
// The float8 conversions, where the hardware has none. e4m3 has no infinity, so it overflows to NaN.
LG_FN f8_e4m3 lg_soft_to_e4m3(f32 x) {
  const u32 code = lg_float8_magnitude(x, 3, 7);
  return (f8_e4m3)((code < 0x7f ? code : 0x7f) | (lg_bits_of_f32(x) >> 24 & 0x80));
}
LG_FN f8_e5m2 lg_soft_to_e5m2(f32 x) {
  const u32 code = lg_float8_magnitude(x, 2, 15);
  return (f8_e5m2)((x != x ? 0x7e : code < 0x7c ? code : 0x7c) | (lg_bits_of_f32(x) >> 24 & 0x80));
}
// The bits of the fp16 that is 2^-8 of `x`.
LG_FN f16 lg_e4m3_as_f16(f8_e4m3 x) { return (f16)(((x & 0x7f) == 0x7f ? 0x7e00 : (x & 0x7f) << 7) | (x & 0x80) << 8); }

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). The counter is `block` and `choice / 4`, and
// the result is word `choice % 4` of the four.
LG_FN u64 lg_philox_u64(u64 key, u64 block, u64 choice) {
  u32 k0 = (u32)key, k1 = (u32)(key >> 32);
  u32 a = (u32)block, b = (u32)(block >> 32), c = (u32)(choice >> 2), d = 0;
  LG_UNROLL
  for (int round = 0; round < 10; ++round, k0 += 0x9E3779B9u, k1 += 0xBB67AE85u) {
    const u64 first = (u64)a * 0xD2511F53u, second = (u64)c * 0xCD9E8D57u;
    a = (u32)(second >> 32) ^ b ^ k0;
    c = (u32)(first >> 32) ^ d ^ k1;
    b = (u32)second;
    d = (u32)first;
  }
  return choice & 2 ? (choice & 1 ? d : c) : (choice & 1 ? b : a);
}

LG_FN idx lg_min(idx a, idx b) { return a < b ? a : b; }
LG_FN idx lg_max(idx a, idx b) { return a > b ? a : b; }
LG_FN idx lg_floordiv(idx a, idx b) { return a < 0 ? ~(idx)((uidx)~a / (uidx)b) : (idx)((uidx)a / (uidx)b); }

// Every thread that finds a bad index writes the same word, so no atomic is needed.
LG_FN bool lg_check(bool valid, bool live, i32* error_flag, i32 check_id) {
  if (live && !valid) *error_flag = check_id;
  return valid;
}

// Integer division as NumPy has it: towards minus infinity, and 0 for a divisor of 0.
LG_FN i64 lg_floor_divide_i64(i64 a, i64 b) {
  if (b == 0) return 0;
  if (b == -1) return (i64)(0 - (u64)a);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
LG_FN i64 lg_remainder_i64(i64 a, i64 b) {
  if (b == 0 || b == -1) return 0;
  const i64 r = a % b;
  return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}
LG_FN u64 lg_floor_divide_u64(u64 a, u64 b) { return b ? a / b : 0; }
LG_FN u64 lg_remainder_u64(u64 a, u64 b) { return b ? a % b : 0; }

LG_FN u64 lg_pow_u64(u64 base, u64 exponent) {
  u64 result = 1;
  for (; exponent; exponent >>= 1, base *= base)
    if (exponent & 1) result *= base;
  return result;
}
// A negative exponent gives the true value rounded towards zero.
LG_FN i64 lg_pow_i64(i64 base, i64 exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  return (i64)lg_pow_u64((u64)base, (u64)exponent);
}

// A count outside the width shifts every bit out.
LG_FN u64 lg_shift_left_u64(u64 a, u64 count) { return count < 64 ? a << count : 0; }
LG_FN i64 lg_shift_left_i64(i64 a, i64 count) { return (i64)lg_shift_left_u64((u64)a, (u64)count); }
LG_FN u64 lg_shift_right_u64(u64 a, u64 count) { return count < 64 ? a >> count : 0; }
LG_FN i64 lg_shift_right_i64(i64 a, i64 count) { return a >> ((u64)count < 64 ? count : 63); }
