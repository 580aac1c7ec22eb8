// A whole score function on one score: its value, and then its derivatives by a sweep back over the nodes.
#pragma once

#include "semantics/score_arithmetic.hpp"

namespace regard {

// Nodes in memory, which an evaluation loops over.
struct ListedNodes {
  static constexpr int32_t capacity = most_score_nodes;
  const ScoreNode* nodes;
  int32_t size;

  template <bool reversed, class Step>
  REGARD_DEVICE void each(Step& step) const {
    for (int32_t n = 0; n < size; ++n) step(reversed ? size - 1 - n : n, nodes[reversed ? size - 1 - n : n]);
  }
};

// A node whose operation is part of its type. The compiler then inlines only that operation's arithmetic, and
// compiles several times faster.
template <ScoreOp known>
struct KnownNode : ScoreNode {
  static constexpr ScoreOp op = known;
};

// Nodes known at compile time, from `Source::nodes`, a constexpr array. An evaluation unrolls into
// straight-line code that keeps its values in registers.
template <class Source>
struct CompiledNodes {
  static constexpr int32_t size = sizeof(Source::nodes) / sizeof(ScoreNode);
  static constexpr int32_t capacity = size;

  // Recurses by halves. Recursing one node at a time would inline the rest of the chain once for each node.
  template <bool reversed, int32_t first = 0, int32_t count = size, class Step>
  REGARD_DEVICE void each(Step& step) const {
    if constexpr (count > 1) {
      each<reversed, first, count / 2>(step);
      each<reversed, first + count / 2, count - count / 2>(step);
    } else {
      constexpr int32_t number = reversed ? size - 1 - first : first;
      constexpr KnownNode<Source::nodes[number].op> node{Source::nodes[number]};
      step(number, node);
    }
  }
};

// Selects nodes by what they depend on: bit n selects those whose `depends_on` is exactly n.
struct NodeSet {
  uint8_t bits = 0xFF;

  REGARD_INLINE constexpr bool has(const ScoreNode& node) const { return (bits >> node.depends_on & 1) != 0; }
  REGARD_INLINE constexpr NodeSet operator|(NodeSet other) const {
    return {static_cast<uint8_t>(bits | other.bits)};
  }
  REGARD_INLINE constexpr NodeSet operator~() const { return {static_cast<uint8_t>(~bits)}; }
};

REGARD_INLINE constexpr NodeSet nodes_depending_on(uint8_t sources) {
  return {static_cast<uint8_t>(1 << sources)};
}

template <class Math, class Nodes = ListedNodes>
class ScoreEvaluation {
 public:
  using Real = typename Math::Real;
  using Value = typename ScoreArithmetic<Math>::Value;

  // Only the tensors of `function` are used; the nodes come from `nodes`.
  REGARD_DEVICE explicit ScoreEvaluation(const ScoreFunction& function, Nodes nodes = {})
      : function_(function), nodes_(nodes) {
    values_[0] = {};
  }

  // Nodes that are not `chosen` keep their values, so that what many scores share is computed once.
  REGARD_DEVICE void update(NodeSet chosen, Real score, const ScorePlace& place) {
    Forward step{*this, chosen, score, place};
    nodes_.template each<false>(step);
  }

  REGARD_DEVICE Real forward(Real score, const ScorePlace& place, NodeSet chosen = {}) {
    update(chosen, score, place);
    return values_[nodes_.size - 1].real;
  }

  REGARD_DEVICE Value& value(int32_t number) { return values_[number]; }

  // Backward through the latest `forward`: from the gradient of the function's value to that of the score.
  REGARD_DEVICE Real backward(Real gradient) const {
    return sweep<ScoreNode::by_score>(gradient, Unwanted{});
  }

  // The same, but it also calls add(element, gradient) for each load from score_floats, with the element
  // clamped to the tensor. An `add` that takes four arguments also gets the load's number and node.
  template <class Add>
  REGARD_DEVICE Real backward(Real gradient, const Add& add) const {
    return sweep<ScoreNode::by_score | ScoreNode::by_floats>(gradient, add);
  }

 private:
  using Arithmetic = ScoreArithmetic<Math>;

  struct Unwanted {
    REGARD_DEVICE void operator()(int32_t /*element*/, Real /*gradient*/) const {}
  };

  struct Forward {
    ScoreEvaluation& self;
    NodeSet chosen;
    Real score;
    const ScorePlace& place;

    template <class Node>
    REGARD_DEVICE void operator()(int32_t number, const Node& node) const {
      if (!chosen.has(node)) return;
      auto& values = self.values_;
      values[number] =
          Arithmetic::value(node.op, node, self.function_, score, place, values[node.operands[0]],
                            values[node.operands[1]], values[node.operands[2]]);
    }
  };

  // Sums start from -0, since a compiler may simplify x + -0 to x, but not x + 0.
  struct Clear {
    Real* gradients;
    REGARD_DEVICE void operator()(int32_t number, const ScoreNode& /*node*/) const {
      gradients[number] = -Real{0};
    }
  };

  template <uint8_t wanted, class Add>
  struct Backward {
    const ScoreEvaluation& self;
    const Add& add;
    Real* gradients;
    Real of_score = -Real{0};

    template <class Node>
    REGARD_DEVICE void operator()(int32_t number, const Node& node) {
      if ((node.derivatives & wanted) == 0) return;
      const auto& values = self.values_;
      const uint8_t* operands = node.operands;
      if (node.op == ScoreOp::score) {
        of_score += gradients[number];
      } else if (node.op == ScoreOp::load_float) {
        const int32_t element = loaded_element(values[operands[0]].integer, self.function_.float_count);
        if constexpr (requires { add(element, gradients[number], number, node); }) {
          add(element, gradients[number], number, node);
        } else {
          add(element, gradients[number]);
        }
      } else {
        const auto shares = Arithmetic::shares(node.op, gradients[number], values[number].real,
                                               values[operands[0]], values[operands[1]]);
        if (node.op != ScoreOp::select) gradients[operands[0]] += shares.of[0];
        if (operand_count(node.op) > 1) gradients[operands[1]] += shares.of[1];
        if (operand_count(node.op) > 2) gradients[operands[2]] += shares.of[2];
      }
    }
  };

  template <uint8_t wanted, class Add>
  REGARD_DEVICE Real sweep(Real gradient, const Add& add) const {
    Real gradients[Nodes::capacity];
    Clear clear{gradients};
    nodes_.template each<false>(clear);
    gradients[nodes_.size - 1] = gradient;
    Backward<wanted, Add> step{*this, add, gradients};
    nodes_.template each<true>(step);
    return step.of_score;
  }

  ScoreFunction function_;
  Nodes nodes_;
  Value values_[Nodes::capacity];
};

}  // namespace regard
