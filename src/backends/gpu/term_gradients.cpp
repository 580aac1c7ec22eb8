#include "backends/gpu/term_gradients.hpp"

#include <bit>

#include "backends/gpu/clear_kernel.hpp"
#include "backends/gpu/term_kernel.hpp"
#include "semantics/views.hpp"

namespace regard::gpu {
namespace {

Shape shape_of_gradient(const char* name, const Call& call) {
  const Argument& gradient = argument_named(name);
  return view_of(gradient, call).given() ? extent_of(gradient, call) : Shape{.rows = 0};
}

ScatteredSums take_sums(const Context& context, int64_t count) {
  constexpr int64_t enough_places = 1 << 14;
  constexpr int64_t most_copies = 32;
  if (count == 0) return {};
  const auto copies =
      static_cast<int32_t>(std::bit_floor<uint64_t>(clamped<int64_t>(enough_places / count, 1, most_copies)));
  ScatteredSums sums{
      .floats = context.workspace.take<float>(copies * count), .count = count, .copies = copies};
  if (context.call.problem.deterministic)
    sums.limbs = context.workspace.take<uint64_t>(ScatteredSums::limb_count * (copies * count));
  return sums;
}

void write_sums(const Context& context, const char* name, const ScatteredSums& sums) {
  if (!sums.wanted()) return;
  const int64_t waves = ceil_div<int64_t>(sums.count, context.launcher.limits().wave_size);
  context.launcher.launch("write_scattered", SmallKernel::grid_of_waves(waves),
                          ScatteredParams{sums, view_of(argument_named(name), context.call),
                                          shape_of_gradient(name, context.call)});
}

}  // namespace

TermGradients start_term_gradients(const Context& context) {
  if (!wants_term_gradients(context.call)) return {};
  const Shape places = shape_of_gradient("drelative_bias", context.call);
  const Workspace::Mark start = context.workspace.mark();
  const TermGradients sums{take_sums(context, count_of(places)),
                           take_sums(context, count_of(shape_of_gradient("dscore_floats", context.call))),
                           dense_view(nullptr, DType::float32, places, 1)};
  clear(context.workspace.since(start), context.launcher);
  return sums;
}

void write_term_gradients(const Context& context, const TermGradients& sums) {
  write_sums(context, "drelative_bias", sums.relative);
  write_sums(context, "dscore_floats", sums.floats);
}

}  // namespace regard::gpu
