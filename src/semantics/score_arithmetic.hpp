// The value of each node of a score function, and its partial derivatives. It all inlines, so that with a
// node that is known when compiling only its own arithmetic is left.
#pragma once

#ifndef __CUDACC_RTC__
#include <math.h>  // NOLINT(modernize-deprecated-headers): CUDA has these overloads in the global namespace
#endif

#include "semantics/score_function.hpp"

namespace regard {

// The elementary functions, some of which a GPU replaces in a derived type. `product` must be rounded before
// it is added to anything, or else be fused alike in forward and backward.
template <class R>
struct StandardMath {
  using Real = R;
  REGARD_DEVICE static R product(R a, R b) { return a * b; }
  REGARD_DEVICE static R quotient(R a, R b) { return a / b; }
  REGARD_DEVICE static R fmod(R a, R b) { return ::fmod(a, b); }
  REGARD_DEVICE static R pow(R a, R b) { return ::pow(a, b); }
  REGARD_DEVICE static R exp(R a) { return ::exp(a); }
  REGARD_DEVICE static R log(R a) { return ::log(a); }
  REGARD_DEVICE static R sqrt(R a) { return ::sqrt(a); }
  REGARD_DEVICE static R tanh(R a) { return ::tanh(a); }
  REGARD_DEVICE static R sin(R a) { return ::sin(a); }
  REGARD_DEVICE static R cos(R a) { return ::cos(a); }
  REGARD_DEVICE static R erf(R a) { return ::erf(a); }
  REGARD_DEVICE static R floor(R a) { return ::floor(a); }
};

struct ScorePlace {
  int32_t batch = 0, head = 0, query = 0, key = 0;
};

// The element that a load reads. Parsing leaves no load from an empty tensor.
REGARD_INLINE int32_t loaded_element(int64_t index, int32_t count) {
  return static_cast<int32_t>(lesser<int64_t>(greater<int64_t>(index, 0), count - 1));
}

template <class Math>
struct ScoreArithmetic {
  using Real = typename Math::Real;

  // Only the member of the node's type means anything.
  struct Value {
    Real real;
    int64_t integer;
  };

  // A number for each of a node's operands.
  struct Shares {
    Real of[3];
  };

  // A node's value, from those of its operands a, b and c. `op` repeats `node.op`, so that it can be a
  // compile-time constant where the node is not. An operand that the operation lacks is not used.
  REGARD_DEVICE static Value value(ScoreOp op, const ScoreNode& node, const ScoreFunction& function,
                                   Real score, const ScorePlace& place, const Value& a, const Value& b,
                                   const Value& c) {
    switch (op) {
      case ScoreOp::score:
        return {score, 0};
      case ScoreOp::batch:
        return {0, place.batch};
      case ScoreOp::head:
        return {0, place.head};
      case ScoreOp::query:
        return {0, place.query};
      case ScoreOp::key:
        return {0, place.key};
      case ScoreOp::real:
        return {node.real, 0};
      case ScoreOp::integer:
        return {0, node.integer};
      case ScoreOp::load_float:
        return {*function.floats.at<float>(loaded_element(a.integer, function.float_count) *
                                           function.floats.row_stride),
                0};
      case ScoreOp::load_integer:
        return {0, function.integers(loaded_element(a.integer, function.integer_count))};
      case ScoreOp::to_real:
        return {static_cast<Real>(a.integer), 0};
      case ScoreOp::to_integer:
        return {0, truncated(a.real)};
      case ScoreOp::less:
        return {0, node.of_reals ? a.real < b.real : a.integer < b.integer};
      case ScoreOp::less_equal:
        return {0, node.of_reals ? a.real <= b.real : a.integer <= b.integer};
      case ScoreOp::equal:
        return {0, node.of_reals ? a.real == b.real : a.integer == b.integer};
      case ScoreOp::select:
        return {a.integer != 0 ? b.real : c.real, a.integer != 0 ? b.integer : c.integer};
      default:
        if (node.is_real) return {of_reals(op, a.real, b.real), 0};
        return {0, of_integers(op, a.integer, b.integer)};
    }
  }

  // Backward through a real node whose value is `result`: returns each operand's gradient. A gradient of 0
  // stays 0 even if a partial derivative is infinite or NaN, so neither a hidden key nor the unused branch of
  // a select makes a NaN.
  REGARD_DEVICE static Shares shares(ScoreOp op, Real gradient, Real result, const Value& a, const Value& b) {
    if (op == ScoreOp::add) return {gradient, gradient, 0};
    if (op == ScoreOp::subtract) return {gradient, -gradient, 0};
    if (op == ScoreOp::select) return {0, a.integer != 0 ? gradient : 0, a.integer != 0 ? 0 : gradient};
    const Shares partial = partials(op, result, a.real, b.real);
    return {gradient == 0 ? 0 : gradient * partial.of[0], gradient == 0 ? 0 : gradient * partial.of[1], 0};
  }

 private:
  REGARD_DEVICE static int64_t truncated(Real a) {
    constexpr auto largest = static_cast<int64_t>(~uint64_t{0} >> 1);
    if (a >= Real{0x1p63F}) return largest;
    if (a > Real{-0x1p63F}) return static_cast<int64_t>(a);
    return a < 0 ? -largest - 1 : 0;  // 0 for NaN
  }

  // Integer arithmetic wraps round, and never traps.
  REGARD_DEVICE static int64_t of_integers(ScoreOp op, int64_t a, int64_t b) {
    const auto x = static_cast<uint64_t>(a);
    const auto y = static_cast<uint64_t>(b);
    switch (op) {
      case ScoreOp::add:
        return static_cast<int64_t>(x + y);
      case ScoreOp::subtract:
        return static_cast<int64_t>(x - y);
      case ScoreOp::multiply:
        return static_cast<int64_t>(x * y);
      case ScoreOp::floor_divide:
        if (b == 0 || b == -1) return static_cast<int64_t>(x * y);
        return a / b - (crosses_zero(a % b, b) ? 1 : 0);
      case ScoreOp::remainder:
        if (b == 0 || b == -1) return 0;
        return a % b + (crosses_zero(a % b, b) ? b : 0);
      case ScoreOp::minimum:
        return lesser(a, b);
      case ScoreOp::maximum:
        return greater(a, b);
      case ScoreOp::absolute:
        return a < 0 ? static_cast<int64_t>(0 - x) : a;
      case ScoreOp::bit_and:
        return static_cast<int64_t>(x & y);
      case ScoreOp::bit_or:
        return static_cast<int64_t>(x | y);
      default:
        return static_cast<int64_t>(x ^ y);
    }
  }

  // Whether C's remainder needs correcting to Python's, which has the divisor's sign.
  template <class T>
  REGARD_DEVICE static bool crosses_zero(T remainder, T divisor) {
    return remainder != 0 && (remainder < 0) != (divisor < 0);
  }

  REGARD_DEVICE static Real floor_quotient(Real a, Real b) {
    if (b == 0) return a / b;
    const Real rest = Math::fmod(a, b);
    return Math::floor((a - rest) / b + Real{0.5F}) - (crosses_zero(rest, b) ? 1 : 0);
  }

  REGARD_DEVICE static Real of_reals(ScoreOp op, Real a, Real b) {
    switch (op) {
      case ScoreOp::add:
        return a + b;
      case ScoreOp::subtract:
        return a - b;
      case ScoreOp::multiply:
        return Math::product(a, b);
      case ScoreOp::floor_divide:
        return floor_quotient(a, b);
      case ScoreOp::remainder: {
        const Real rest = Math::fmod(a, b);
        return crosses_zero(rest, b) ? rest + b : rest;
      }
      // NaN wins, on either side.
      case ScoreOp::minimum:
        return a < b || a != a ? a : b;  // NOLINT(misc-redundant-expression)
      case ScoreOp::maximum:
        return a > b || a != a ? a : b;  // NOLINT(misc-redundant-expression)
      case ScoreOp::absolute:
        return a < 0 ? -a : a;
      case ScoreOp::divide:
        return Math::quotient(a, b);
      case ScoreOp::power:
        return Math::pow(a, b);
      case ScoreOp::exp:
        return Math::exp(a);
      case ScoreOp::log:
        return Math::log(a);
      case ScoreOp::sqrt:
        return Math::sqrt(a);
      case ScoreOp::tanh:
        return Math::tanh(a);
      case ScoreOp::sin:
        return Math::sin(a);
      case ScoreOp::cos:
        return Math::cos(a);
      case ScoreOp::erf:
        return Math::erf(a);
      case ScoreOp::floor:
        return Math::floor(a);
      default:
        return a;
    }
  }

  // The partial derivatives by a and b. At ties and kinks they are PyTorch's.
  REGARD_DEVICE static Shares partials(ScoreOp op, Real result, Real a, Real b) {
    constexpr auto two_over_root_pi = static_cast<Real>(1.1283791670955126);
    const Real a_is_greater = a == b ? Real{0.5F} : a > b ? 1 : 0;
    switch (op) {
      case ScoreOp::multiply:
        return {b, a};
      case ScoreOp::remainder:
        return {1, -floor_quotient(a, b)};
      case ScoreOp::minimum:
        return {1 - a_is_greater, a_is_greater};
      case ScoreOp::maximum:
        return {a_is_greater, 1 - a_is_greater};
      case ScoreOp::absolute:
        return {a > 0 ? Real{1} : a < 0 ? Real{-1} : 0};
      case ScoreOp::divide:
        return {Math::quotient(1, b), -Math::quotient(result, b)};
      case ScoreOp::power:
        return {b == 0 ? 0 : b * Math::pow(a, b - 1), a == 0 && b >= 0 ? 0 : result * Math::log(a)};
      case ScoreOp::exp:
        return {result};
      case ScoreOp::log:
        return {Math::quotient(1, a)};
      case ScoreOp::sqrt:
        return {Math::quotient(Real{0.5F}, result)};
      case ScoreOp::tanh:
        return {1 - result * result};
      case ScoreOp::sin:
        return {Math::cos(a)};
      case ScoreOp::cos:
        return {-Math::sin(a)};
      case ScoreOp::erf:
        return {two_over_root_pi * Math::exp(-a * a)};
      default:
        return {};
    }
  }
};

template <ScoreOp op>
struct KnownScoreOp {
  static constexpr ScoreOp value = op;
};

// Calls action(KnownScoreOp<op>), so that an interpreter branches on the operation once for a row of scores.
template <int32_t first = 0, class Action>
REGARD_DEVICE void with_known_op(ScoreOp op, const Action& action) {
  if (op == static_cast<ScoreOp>(first)) return action(KnownScoreOp<static_cast<ScoreOp>(first)>{});
  if constexpr (first + 1 < score_op_count) with_known_op<first + 1>(op, action);
}

}  // namespace regard
