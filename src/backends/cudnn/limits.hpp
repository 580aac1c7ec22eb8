#pragma once

#include "backends/backend.hpp"

namespace regard::cudnn {

// What cuDNN cannot do by the contract, as far as that is known without asking it.
std::optional<Refusal> check_limits(const Call& call);

// A bias is 11ss, 1hss, b1ss or bhss to cuDNN.
Shape shape_of_bias(const Call& call);

}  // namespace regard::cudnn
