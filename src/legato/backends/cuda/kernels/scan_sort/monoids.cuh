// What a scan combines. A thread lifts its elements to a monoid's Local, and lowers those to results.
// Threads exchange its State. `combine` is associative, and takes the earlier first.
#pragma once
#include "prelude.cuh"

namespace lg::prefix {

template <class S>
struct OneLevel {
  typedef S State;
  typedef S Local;
  static LG_FN State normalized(State state) { return state; }
  static LG_FN State to_state(Local local) { return local; }
  static LG_FN Local to_local(State state) { return state; }
};

template <class Io>
struct Plain : OneLevel<typename Io::T> {
  typedef typename Io::T T;
  static LG_FN T identity() { return Io::identity(); }
  static LG_FN T lift(T value, typename Io::Second) { return value; }
  static LG_FN T combine(T a, T b) { return Io::combine(a, b); }
  static LG_FN T lower(T value) { return value; }
};

template <class T> struct Flagged { T value; u32 restarts; };

// It starts again wherever the second operand is true.
template <class Io>
struct Segmented : OneLevel<Flagged<typename Io::T>> {
  typedef typename Io::T T;
  static LG_FN Flagged<T> identity() { return {Io::identity(), 0}; }
  static LG_FN Flagged<T> lift(T value, bool restarts) { return {value, restarts}; }
  static LG_FN Flagged<T> combine(Flagged<T> a, Flagged<T> b) {
    return {b.restarts ? b.value : Io::combine(a.value, b.value), a.restarts | b.restarts};
  }
  static LG_FN T lower(Flagged<T> state) { return state.value; }
};

LG_FN f64 lg_times_power(f64 x, int exponent) { return ldexp(x, exponent); }
LG_FN c128 lg_times_power(c128 z, int exponent) { return {ldexp(z.re, exponent), ldexp(z.im, exponent)}; }

// The product of a stretch may overflow where no prefix does, so its exponent is kept apart.
template <class W> struct Scaled { W mantissa; int exponent; };

LG_FN Scaled<f64> lg_scaled(f64 x) {
  int exponent;
  const f64 mantissa = frexp(x, &exponent);
  return {mantissa, exponent};
}
LG_FN Scaled<c128> lg_scaled(c128 z) {
  const int exponent = lg_scaled(fmax(fabs(z.re), fabs(z.im))).exponent;
  return {lg_times_power(z, -exponent), exponent};
}

// Products are taken in double precision: near 1, the roundings of single precision lean one way.
// Nearly a thousand mantissas can be multiplied before their product must be `normalized`.
template <class Io>
struct Product {
  typedef typename Io::T T;
  typedef Scaled<typename Io::Wide> State;
  typedef State Local;
  static_assert(Io::THREADS <= 512);
  // Far beyond any range, while a block's sum still fits.
  static constexpr int MAX_EXPONENT = 1 << 21;
  static LG_FN State identity() { return {Io::one(), 0}; }
  static LG_FN State normalized(State state) {
    const State scaled = lg_scaled(state.mantissa);
    return {scaled.mantissa, max(min(state.exponent + scaled.exponent, MAX_EXPONENT), -MAX_EXPONENT)};
  }
  static LG_FN State to_state(Local local) { return normalized(local); }
  static LG_FN Local to_local(State state) { return state; }
  static LG_FN State lift(T value, typename Io::Second) { return lg_scaled(Io::widen(value)); }
  static LG_FN State combine(State a, State b) { return {Io::times(a.mantissa, b.mantissa), a.exponent + b.exponent}; }
  static LG_FN T lower(State state) { return Io::narrow(lg_times_power(state.mantissa, state.exponent)); }
};

// For single precision, where a thread's few elements stay within the range of a double.
template <class Io>
struct SingleProduct : Product<Io> {
  typedef typename Io::T T;
  typedef typename Io::Wide Local;
  using Product<Io>::combine;
  using Product<Io>::normalized;
  static LG_FN Local normalized(Local local) { return local; }
  static LG_FN Scaled<Local> to_state(Local local) { return lg_scaled(local); }
  static LG_FN Local to_local(Scaled<Local> state) { return lg_times_power(state.mantissa, state.exponent); }
  static LG_FN Local lift(T value, typename Io::Second) { return Io::widen(value); }
  static LG_FN Local combine(Local a, Local b) { return Io::times(a, b); }
  static LG_FN T lower(Local local) { return Io::narrow(local); }
};

template <class Factor, class W> struct Affine { Factor factor; W sum; };

// The linear recurrence h = factor * h + term, whose factors are the second operand.
template <class Io, class P>
struct Recurrence {
  typedef typename Io::T T;
  typedef typename Io::Wide W;
  typedef Affine<Scaled<W>, W> State;
  typedef Affine<typename P::Local, W> Local;
  static LG_FN W apply(W factor, W x) { return Io::times(factor, x); }
  static LG_FN W apply(Scaled<W> factor, W x) { return lg_times_power(Io::times(factor.mantissa, x), factor.exponent); }

  static LG_FN State identity() { return {P::identity(), Io::widen(Io::identity())}; }
  static LG_FN State normalized(State state) { return state; }
  static LG_FN State to_state(Local local) { return {P::to_state(local.factor), local.sum}; }
  static LG_FN Local to_local(State state) { return {P::to_local(state.factor), state.sum}; }
  static LG_FN Local lift(T term, T factor) { return {P::lift(factor, {}), Io::widen(term)}; }
  template <class Factor>
  static LG_FN Affine<Factor, W> combine(Affine<Factor, W> a, Affine<Factor, W> b) {
    return {P::normalized(P::combine(a.factor, b.factor)), Io::plus(apply(b.factor, a.sum), b.sum)};
  }
  static LG_FN T lower(Local local) { return Io::narrow(local.sum); }
};
template <class Io> using Linear = Recurrence<Io, Product<Io>>;
template <class Io> using SingleLinear = Recurrence<Io, SingleProduct<Io>>;

}  // namespace lg::prefix
