#include "arch/entry.hpp"
#include "backends/decode/append_kernel.hpp"

namespace regard::decode {

REGARD_KERNEL(append_tokens, AppendTokens<arch::Target>);

}  // namespace regard::decode
