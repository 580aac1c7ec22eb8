regard_library_part(regard_cpu
  ../../arch/simd/isa.cpp backward.cpp bias_gradient.cpp cpu.cpp entries.cpp exact_sums.cpp forward.cpp
  key_index.cpp lookahead.cpp scratch.cpp threads.cpp)
regard_compile_as_one(regard_cpu)
# The tests link the rest without this file, which needs the kernels.
set_source_files_properties(cpu.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(regard_cpu PUBLIC OpenMP::OpenMP_CXX)

# The kernels for one instruction set, and the compiler's switches for it.
function(regard_cpu_kernels isa)
  regard_library_part(regard_cpu_${isa} kernels/kernels.cpp)
  target_compile_definitions(regard_cpu_${isa} PRIVATE
    REGARD_ISA=${isa} REGARD_ISA_HEADER="arch/simd/${isa}.hpp" REGARD_ISA_KERNELS=${isa}_kernels)
  # Optimised in every build, so that nothing shared is left out of line. Without contraction, forward and
  # backward round alike. Traps and errno would keep the loops of score functions scalar.
  target_compile_options(regard_cpu_${isa} PRIVATE
    -O2 $<$<CXX_COMPILER_ID:GNU>:-funswitch-loops> -ffp-contract=off -fno-trapping-math -fno-math-errno ${ARGN})
endfunction()

regard_cpu_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  regard_cpu_kernels(avx2 ${avx2})
  regard_cpu_kernels(avx512 ${avx512})
  regard_cpu_kernels(avx512_bf16 ${avx512} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  regard_cpu_kernels(neon)
endif()
