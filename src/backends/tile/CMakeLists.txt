regard_library_part(regard_tile mixed_batch.cpp passes.cpp selection.cpp tile.cpp)
regard_compile_as_one(regard_tile)
regard_kernels(regard_tile_kernels "${REGARD_WITH_TILE_CUDA}"
  kernels/backward_bfloat16.cu kernels/backward_float16.cu kernels/float32.cu
  kernels/forward_bfloat16.cu kernels/forward_float16.cu kernels/interpreted.cu kernels/small.cu
  kernels/tangents_16.cu kernels/tangents_32.cu)
# They are slow anyway, and this halves their time to assemble.
set_source_files_properties(kernels/interpreted.cu PROPERTIES COMPILE_OPTIONS -Xptxas=-O1)

if(REGARD_WITH_TILE_HIP OR REGARD_WITH_HIP_TESTS)
  add_subdirectory(amd)
endif()
