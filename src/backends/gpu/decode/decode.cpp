#include "backends/gpu/decode/decode.hpp"

#include "backends/gpu/decode/plan.hpp"
#include "backends/gpu/elements.hpp"
#include "backends/gpu/prepasses.hpp"
#include "backends/gpu/small_kernel.hpp"

namespace regard::gpu::decode {
namespace {

constexpr int32_t largest_dim = 256;
constexpr int32_t most_heads = 1 << 20;  // so that the chunks of a pass's output can be counted in int32

bool takes_tensors(const Problem& problem, const Outputs& outputs) {
  return size_of(problem.q.dtype) == sizeof(uint16_t) && greater(problem.dim, problem.dim_v) <= largest_dim &&
         is_chunked(problem.q, problem.dim) && is_chunked(problem.k, problem.dim) &&
         is_chunked(problem.v, problem.dim_v) && is_chunked(outputs.out, problem.dim_v);
}

// More queries come here only where an ordinary kernel would walk a long way with a few blocks. Each track
// reads the keys again, and a mask or a bias is read an element at a time.
bool is_short_prefill(const Problem& problem) {
  constexpr int32_t longest = 128;
  constexpr int32_t most_tracks = 32;
  constexpr int64_t least_keys = 2048;
  if (problem.deterministic || problem.queries.packed() || problem.mask.given() || problem.bias.given())
    return false;
  const int64_t queries = problem.queries.capacity;
  const double tracks = 1.0 * problem.batch * problem.kv_heads *
                        static_cast<double>(ceil_div<int64_t>(problem.group * queries, tile_rows));
  return queries <= longest && tracks <= most_tracks &&
         lesser<int64_t>(problem.keys.max_length, problem.band.left + problem.band.right) >= least_keys;
}

}  // namespace

bool takes(const Call& call) {
  if (!call.variant.empty() && splitting_of(call) == Splitting::automatic) return false;
  const Problem& problem = call.problem;
  const int32_t queries = queries_per_pass(problem);
  if (call.pass != Pass::forward || queries < 1) return false;
  if (queries > most_queries && !is_short_prefill(problem)) return false;
  if (problem.batch == 0 || problem.heads == 0 || problem.heads > most_heads) return false;
  if (problem.dropout.active || problem.segmented()) return false;
  // Whether a packed call gets here depends on all of its sequences, and so would each one's bits.
  if (problem.deterministic && problem.queries.packed()) return false;
  return takes_tensors(problem, call.outputs);
}

Splitting splitting_of(const Call& call) {
  if (call.variant == split_variant) return Splitting::always;
  return call.variant == unsplit_variant ? Splitting::never : Splitting::automatic;
}

std::optional<Refusal> check_variant(const Call& call) {
  if (splitting_of(call) == Splitting::automatic || takes(call)) return std::nullopt;
  return refuse("variant", call.variant,
                " is for forward with few queries, aligned 16-bit tensors and head dims to ", largest_dim,
                ", without dropout or segments");
}

std::string kernel_name(const Problem& problem) {
  return std::string("decode_") + name_of(problem.q.dtype) + "_" + std::to_string(tiling_for(problem).dim);
}

void run(const Problem& problem, const Outputs& outputs, Workspace& workspace, arch::Launcher& launcher,
         Splitting splitting) {
  const Params params = plan(problem, outputs, launcher.limits(), splitting, workspace);
  pad_outputs(problem, outputs, launcher);
  const int64_t blocks = int64_t{params.schedule.shares} * params.tracks.value();
  launcher.launch(kernel_name(problem),
                  {blocks, block_waves, params.stages * tiling_for(problem).stage_bytes()}, params);

  launcher.launch(problem.q.dtype == DType::float16 ? "decode_merge_float16" : "decode_merge_bfloat16",
                  SmallKernel::grid(int64_t{params.parts.join_count} * params.blocks_per_join.value()),
                  params);
}

}  // namespace regard::gpu::decode
