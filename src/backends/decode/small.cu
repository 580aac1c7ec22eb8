#include "arch/entry.hpp"
#include "backends/decode/append_kernel.hpp"
#include "backends/decode/mixed_batch_kernels.hpp"

namespace regard::decode {

REGARD_KERNEL(append_tokens, AppendTokens<arch::Target>);
REGARD_KERNEL(choose_prompts, ChoosePrompts<arch::Target>);
REGARD_KERNEL(widen_pages, WidenPages<arch::Target>);

}  // namespace regard::decode
