#pragma once

#include "dispatch/choose.hpp"

namespace regard {

// Chooses a back end, makes every check that is left, and only then lets it write.
void run(const Call& call, const Request& request, const regard_execution& execution);

}  // namespace regard
