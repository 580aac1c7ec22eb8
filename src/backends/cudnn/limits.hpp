// Which calls the back end takes. Nothing here needs cuDNN or a GPU.
#pragma once

#include "backends/gpu/copies.hpp"

namespace regard::cudnn {

inline constexpr Features features{
    Feature::forward, Feature::backward, Feature::float16,     Feature::bfloat16,     Feature::bias,
    Feature::lengths, Feature::causal,   Feature::determinism, Feature::partial_keys, Feature::bias_gradient};

gpu::Copies copies_for(const Call& call);

// Refuses the calls for which cuDNN is known not to meet the contract. cuDNN itself may decline more.
std::optional<Refusal> check_limits(const Call& call);

// The bias's shape as cuDNN sees it: only the batch and the heads may broadcast.
Shape shape_of_bias(const Call& call);

}  // namespace regard::cudnn
