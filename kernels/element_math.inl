// The arithmetic on each element, written once: V is a float on CUDA and a vector on the host.
//
// Highway compiles each function once per instruction set, so this is not a header but is included
// inside a namespace. That namespace provides splat(float), square_root(V), choose(mask, V, V) and
// clamp(V, limit), which keeps a NaN, and SW_ELEMENT marks its functions. Nothing is fused into a
// multiply-add, so every device and instruction set gives the same bits.

template <class V>
SW_ELEMENT V clip_element(V gradient, float multiplier, float limit) {
  return clamp(gradient * splat(multiplier), limit);
}

template <class V>
SW_ELEMENT void update_element(Rule rule, const Coefficients& c, V gradient, V& weight, V& moment1,
                               V& moment2) {
  V direction = clip_element(gradient, c.multiplier, c.limit) + splat(c.l2) * weight;
  if (rule == Rule::kMomentum) {
    moment1 = splat(c.keep1) * moment1 + splat(c.take1) * direction;
    direction = splat(c.use_gradient) * direction + splat(c.use_momentum) * moment1;
  } else if (rule == Rule::kAdam) {
    moment1 = moment1 + splat(c.take1) * (direction - moment1);
    moment2 = splat(c.keep2) * moment2 + splat(c.take2) * direction * direction;
    direction = moment1 / (square_root(moment2) * splat(c.unbias2) + splat(c.eps));
  }
  weight = splat(c.shrink) * weight - splat(c.step_size) * direction;
}

// One step of a collective's reduction; an average is a sum here. A NaN on either side stays.
template <class V>
SW_ELEMENT V combine_elements(Op op, V a, V b) {
  if (op == Op::kSum || op == Op::kAvg) return a + b;
  if (op == Op::kProd) return a * b;
  if constexpr (std::is_unsigned_v<V>) {
    if (is_bitwise(op)) return op == Op::kAnd ? a & b : op == Op::kOr ? a | b : a ^ b;
  }
  // NOLINTNEXTLINE(misc-redundant-expression): it is false for a NaN.
  return choose(op == Op::kMin ? b < a : a < b, b, choose(b == b, a, b));
}
