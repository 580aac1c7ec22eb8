// Forward for a few queries against many keys, shared by the GPU back ends. docs/decode.md explains it.
#pragma once

#include <string>

#include "arch/launcher.hpp"
#include "backends/backend.hpp"
#include "base/workspace.hpp"

namespace regard::gpu::decode {

// Whether several blocks share a sequence's keys. Only tests force it.
enum class Splitting : uint8_t { automatic, always, never };

// A variant that is not decode's keeps even a few queries to the back end's own kernels.
bool takes(const Call& call);

// A back end's variants that force the splitting. They refuse the calls that decode does not take.
inline constexpr const char* split_variant = "decode_split";
inline constexpr const char* unsplit_variant = "decode_unsplit";
Splitting splitting_of(const Call& call);
std::optional<Refusal> check_variant(const Call& call);

// These two are for calls that it takes.
std::string kernel_name(const Problem& problem);

// Writes every row of the outputs, padding included. With `arch::DryRun` it only measures the workspace.
void run(const Problem& problem, const Outputs& outputs, Workspace& workspace, arch::Launcher& launcher,
         Splitting splitting = Splitting::automatic);

}  // namespace regard::gpu::decode
