// Parses and type-checks the text of a score function; docs/score-functions.md has the grammar.
#include <algorithm>
#include <charconv>
#include <cmath>

#include "semantics/validate.hpp"

namespace regard {
namespace {

// A letter is `r` for a real, `i` for an integer, and `x` for either, but the same throughout a node.
struct Signature {
  std::string_view name;
  std::string_view operands;
  char result;
};

// In ScoreOp's order.
constexpr Signature signatures[] = {
    {"score", "", 'r'},       {"batch", "", 'i'},       {"head", "", 'i'},
    {"query", "", 'i'},       {"key", "", 'i'},         {"real", "", 'r'},
    {"integer", "", 'i'},     {"load_float", "i", 'r'}, {"load_integer", "i", 'i'},
    {"to_real", "i", 'r'},    {"to_integer", "r", 'i'}, {"add", "xx", 'x'},
    {"subtract", "xx", 'x'},  {"multiply", "xx", 'x'},  {"floor_divide", "xx", 'x'},
    {"remainder", "xx", 'x'}, {"minimum", "xx", 'x'},   {"maximum", "xx", 'x'},
    {"absolute", "x", 'x'},   {"less", "xx", 'i'},      {"less_equal", "xx", 'i'},
    {"equal", "xx", 'i'},     {"select", "ixx", 'x'},   {"bit_and", "ii", 'i'},
    {"bit_or", "ii", 'i'},    {"bit_xor", "ii", 'i'},   {"divide", "rr", 'r'},
    {"power", "rr", 'r'},     {"exp", "r", 'r'},        {"log", "r", 'r'},
    {"sqrt", "r", 'r'},       {"tanh", "r", 'r'},       {"sin", "r", 'r'},
    {"cos", "r", 'r'},        {"erf", "r", 'r'},        {"floor", "r", 'r'},
    {"detach", "r", 'r'}};
static_assert(std::size(signatures) == score_op_count);

class NodeParser {
 public:
  NodeParser(std::string_view text, const std::vector<ScoreNode>& earlier)
      : text_(text), rest_(text), earlier_(earlier) {}

  ScoreNode parse(const ScoreFunction& function) {
    const auto* signature = std::ranges::find(signatures, next_word(), &Signature::name);
    if (signature == std::end(signatures)) reject_node("must begin with the name of an operation");
    node_.op = static_cast<ScoreOp>(signature - signatures);
    read_operands(*signature);
    if (node_.op == ScoreOp::real) node_.real = static_cast<float>(next_number<double>("a number"));
    if (node_.op == ScoreOp::integer) node_.integer = next_number<int64_t>("an int64");
    if (!next_word().empty()) reject_node("has more words than ", signature->name, " takes");
    if (std::isnan(node_.real)) reject_node("a constant must not be NaN");
    if (node_.op == ScoreOp::load_float && !function.floats.given()) reject_node("score_floats is not given");
    if (node_.op == ScoreOp::load_integer && !function.integers.given())
      reject_node("score_integers is not given");
    if (node_.op == ScoreOp::load_float && function.float_count == 0) return {.op = ScoreOp::real};
    if (node_.op == ScoreOp::load_integer && function.integer_count == 0)
      return {.op = ScoreOp::integer, .is_real = false};
    note_sources();
    return node_;
  }

 private:
  template <class... Parts>
  [[noreturn]] void reject_node(const Parts&... rule) const {
    constexpr size_t most_quoted = 60;
    reject("score_function's node ", earlier_.size(), " is '",
           text_.substr(std::min(text_.find_first_not_of(blanks), text_.size()), most_quoted), "', but ",
           rule...);
  }

  std::string_view next_word() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(blanks), rest_.size()));
    const std::string_view word = rest_.substr(0, rest_.find_first_of(blanks));
    rest_.remove_prefix(word.size());
    return word;
  }

  template <class T>
  T next_number(const char* what) {
    const std::string_view word = next_word();
    T number{};
    const auto [end, error] = std::from_chars(word.begin(), word.end(), number);
    if (error != std::errc{} || end != word.end())
      reject_node("needs ", what, word.empty() ? " more" : " there");
    return number;
  }

  void read_operands(const Signature& signature) {
    char either = 0;
    uint8_t* place = node_.operands;
    for (char wanted : signature.operands) {
      const auto number = next_number<size_t>("a node's number");
      if (number >= earlier_.size()) reject_node("may use only earlier nodes");
      const ScoreNode& operand = earlier_[number];
      const char type = operand.is_real ? 'r' : 'i';
      if (wanted == 'x' && either == 0) either = type;
      if (wanted == 'x') wanted = either;
      if (type != wanted)
        reject_node("node ", number, " must then be ", wanted == 'r' ? "a real" : "an integer");
      if (place == node_.operands) node_.of_reals = operand.is_real;
      *place++ = static_cast<uint8_t>(number);
      node_.depends_on |= operand.depends_on;
      node_.derivatives |= operand.derivatives;
    }
    node_.is_real = (signature.result == 'x' ? either : signature.result) == 'r';
  }

  void note_sources() {
    const ScoreOp op = node_.op;
    if (op == ScoreOp::query) node_.depends_on = ScoreNode::on_query;
    if (op == ScoreOp::key) node_.depends_on = ScoreNode::on_key;
    if (op == ScoreOp::score) {
      node_.depends_on = ScoreNode::on_score;
      node_.derivatives = ScoreNode::by_score;
    }
    if (op == ScoreOp::load_float) node_.derivatives = ScoreNode::by_floats;
    if (!node_.is_real || op == ScoreOp::floor || op == ScoreOp::floor_divide || op == ScoreOp::detach)
      node_.derivatives = 0;
  }

  static constexpr std::string_view blanks = " \t\r\n";

  std::string_view text_, rest_;
  const std::vector<ScoreNode>& earlier_;
  ScoreNode node_;
};

}  // namespace

std::vector<ScoreNode> parse_score_function(std::string_view text, const ScoreFunction& function) {
  std::vector<ScoreNode> nodes;
  if (text.empty()) return nodes;
  if (const auto count = std::ranges::count(text, ';') + 1; count > most_score_nodes)
    reject("score_function has ", count, " nodes, but may have at most ", most_score_nodes);
  for (size_t begin = 0, end = 0; begin <= text.size(); begin = end + 1) {
    end = std::min(text.find(';', begin), text.size());
    nodes.push_back(NodeParser(text.substr(begin, end - begin), nodes).parse(function));
  }
  if (!nodes.back().is_real)
    reject("score_function ends with an integer, but its last node is the new score");
  return nodes;
}

}  // namespace regard
