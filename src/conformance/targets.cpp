#include "conformance/targets.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace regard::conformance {
namespace {

std::vector<Target> all_targets() {
  std::vector<Target> targets;
  std::optional<regard_device> gpu;
  for (const regard_backend_info& info : describe_backends()) {
    if (info.state != REGARD_ABLE) continue;
    targets.push_back({info.name, info.device});
    for (const std::string& variant : variants_of(info)) {
      targets.push_back({sentence(info.name, ':', variant), info.device});
    }
    // Without tile, some legal calls have no back end on a GPU.
    if (info.name == std::string_view("tile") && info.device.type != REGARD_DEVICE_CPU && !info.experimental)
      gpu = info.device;
  }
  // It may pair one back end's forward with another's backward.
  if (gpu) targets.push_back({"auto", *gpu});
  return targets;
}

[[noreturn]] void fail_to_run(const std::string& name, const std::vector<Target>& targets) {
  std::string reason;
  for (const regard_backend_info& info : describe_backends()) {
    if (info.state != REGARD_ABLE && name.substr(0, name.find(':')) == info.name)
      reason = sentence(" (", info.detail, ')');
  }
  std::string usable;
  for (const Target& target : targets) usable += ' ' + target.name;
  fail(REGARD_INVALID_VALUE, "back end '", name, "' cannot run here", reason, "; these can:", usable);
}

bool has_only_options_of_eight_bit_kernels(const Case& spec) {
  return spec.e4m3_queries && spec.dim >= 64 && spec.dim == spec.dim_v && !spec.mask.given() &&
         !spec.bias.given() && !spec.blocks.given() && !spec.relative_bias.given() &&
         spec.slopes == Slopes::none && spec.dropout == 0 && spec.queries.ids.empty() &&
         std::max({spec.q.storage, spec.k.storage, spec.v.storage}) <= Storage::padded;
}

bool has_only_options_of_relative_kernels(const Case& spec) {
  const bool bias_fits = !spec.bias.given() || (spec.float32_bias && spec.bias.axes.ends_with("1k"));
  return std::max(spec.dim, spec.dim_v) <= 128 && bias_fits && !spec.softcap && !spec.scale &&
         spec.queries.ids.empty() && (spec.dropout == 0 || !spec.has_backward());
}

}  // namespace

bool Target::is_named_by(const std::string& text) const {
  return text == name || text == name + ':' || name.starts_with(text + ':');
}

bool Target::has_known_fault(const Case& spec, const std::string& complaint) const {
  const bool only_keys = complaint.starts_with("dk[") || complaint.starts_with("dv[");
  return is_foreign() && spec.kind == "hard/low-scores" && spec.sq == 1 && only_keys &&
         complaint.find("NaN") != std::string::npos;
}

bool Target::must_run(const Case& spec, bool deterministic) const {
  if (is_variant() || is_foreign()) return false;
  if (name == "short") return spec.kind.starts_with("short/");
  if (name != "hopper" && name != "decode") return true;
  // hopper needs NVRTC for a function, and this machine may have none.
  if (spec.has_tangents() || spec.function.given()) return false;
  if (name == "hopper" && spec.e4m3_cache && !has_only_options_of_eight_bit_kernels(spec)) return false;
  if (name == "hopper" && spec.relative_bias.given() && !has_only_options_of_relative_kernels(spec))
    return false;
  if (name == "decode" && (spec.e4m3_queries || spec.blocks.given() || spec.relative_bias.given()))
    return false;
  const int64_t widest = name == "decode" && device.type != REGARD_DEVICE_HIP ? 576 : 256;
  const auto fits = [&](int64_t dim) { return dim <= widest && dim % (spec.e4m3_cache ? 16 : 8) == 0; };
  if (spec.dtype == DType::float32 || !fits(spec.dim) || !fits(spec.dim_v) || spec.out > Storage::padded)
    return false;
  // Gradients are stored as their inputs are, and only inputs are copied.
  if (name == "hopper")
    return !spec.has_backward() ||
           std::max({spec.q.storage, spec.k.storage, spec.v.storage}) <= Storage::padded;
  const bool few_queries =
      spec.layout != REGARD_THD && spec.sq >= 1 && spec.sq <= 16 && spec.batch * spec.heads > 0;
  return few_queries && (!deterministic || spec.queries.lengths.empty()) && !spec.has_backward() &&
         spec.dropout == 0 && spec.queries.ids.empty();
}

std::vector<regard_backend_info> describe_backends() {
  std::vector<regard_backend_info> all;
  for (int32_t index = 0; index < regard_backend_count(); ++index) {
    regard_backend_info& info = all.emplace_back(regard_backend_info{sizeof info});
    const regard_status status = regard_describe_backend(index, &info);
    if (status != REGARD_OK) fail(status, regard_last_error());
  }
  return all;
}

std::vector<std::string> variants_of(const regard_backend_info& backend) {
  std::vector<std::string> variants;
  std::istringstream list(backend.variants);
  for (std::string variant; std::getline(list, variant, ',');) variants.push_back(variant);
  return variants;
}

std::vector<Target> find_targets(const std::vector<std::string>& names) {
  std::vector<Target> targets = all_targets();
  for (const std::string& name : names) {
    if (std::ranges::none_of(targets, [&](const Target& target) { return target.is_named_by(name); }))
      fail_to_run(name, targets);
  }
  if (!names.empty()) {
    std::erase_if(targets, [&](const Target& target) {
      return std::ranges::none_of(names, [&](const std::string& name) { return target.is_named_by(name); });
    });
    return targets;
  }
  // A GPU may be missing, but only a bad setting keeps a back end from the CPU.
  for (const regard_backend_info& info : describe_backends()) {
    if (info.state == REGARD_NO_DEVICE && info.name == std::string_view("cpu"))
      fail_to_run(info.name, targets);
  }
  // The reference is scalar code, and cuDNN takes seconds to compile a plan for each shape.
  for (Target& target : targets) {
    if (target.name == "reference") target.affords = [](const Case& spec) { return cost_of(spec) <= 1e7; };
    if (target.is_foreign()) {
      target.affords = [](const Case& spec) { return spec.kind == "plain/whole-tiles" && spec.dim == 128; };
    }
  }
  return targets;
}

}  // namespace regard::conformance
