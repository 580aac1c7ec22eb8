#pragma once

#include "backends/gpu/copies.hpp"

namespace regard::cudnn {

inline constexpr Features features{
    Feature::forward, Feature::backward, Feature::float16,     Feature::bfloat16,     Feature::bias,
    Feature::lengths, Feature::causal,   Feature::determinism, Feature::partial_keys, Feature::bias_gradient};

gpu::Copies copies_for(const Call& call);

// What cuDNN cannot do by the contract, as far as that is known without asking it.
std::optional<Refusal> check_limits(const Call& call);

// A bias is 11ss, 1hss, b1ss or bhss to cuDNN.
Shape shape_of_bias(const Call& call);

}  // namespace regard::cudnn
