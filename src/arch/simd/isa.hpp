// The instruction sets that vector code is compiled for, and which of them this processor has.
#pragma once

#include <cstdint>

namespace regard::simd {

// On one architecture, a later set is the faster.
enum class Isa : std::uint8_t { baseline, neon, avx2, avx512, avx512_bf16 };

inline constexpr Isa all_isas[] = {Isa::baseline, Isa::neon, Isa::avx2, Isa::avx512, Isa::avx512_bf16};

const char* name_of(Isa isa);
bool processor_has(Isa isa);

}  // namespace regard::simd
