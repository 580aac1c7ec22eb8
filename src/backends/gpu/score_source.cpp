#include "backends/gpu/score_source.hpp"

#include <algorithm>
#include <span>

#include "backends/gpu/node_kernel.hpp"

namespace regard::gpu {

std::string source_of(const ScoreFunction& function) {
  std::string source =
      "#include \"backends/gpu/score_function.hpp\"\n"
      "struct regard::gpu::CompiledFunction { static constexpr ScoreNode nodes[] = {\n";
  for (const ScoreNode& node : std::span(function.nodes, function.size)) {
    const auto& [op, is_real, operands, real, integer, of_reals, depends_on, derivatives] = node;
    source += sentence("{ScoreOp{", static_cast<int>(op), "}, ", is_real, ", {", operands[0], ", ",
                       operands[1], ", ", operands[2], "}, __builtin_bit_cast(float, ",
                       bits_as<uint32_t>(real), "U), int64_t(", static_cast<uint64_t>(integer), "UL), ",
                       of_reals, ", ", depends_on, ", ", derivatives, "},\n");
  }
  return sentence(source, "};\nstatic constexpr DType integer_type{",
                  static_cast<int>(function.integers.dtype), "}; };\n");
}

const ScoreNode* upload_nodes(const Context& context) {
  const ScoreFunction& function = context.call.problem.score_function;
  auto* nodes = context.workspace.take<ScoreNode>(function.size);
  for (int32_t first = 0; nodes != nullptr && first < function.size; first += NodeParams::most) {
    NodeParams params{nodes + first, lesser(function.size - first, int32_t{NodeParams::most})};
    std::copy_n(function.nodes + first, params.count, params.nodes);
    context.launcher.launch("store_nodes", SmallKernel::grid(1), params);
  }
  return nodes;
}

}  // namespace regard::gpu
