regard_library_part(regard_short launch.cpp schedule.cpp short.cpp)
regard_compile_as_one(regard_short)
regard_kernels(regard_short_kernels "${REGARD_WITH_CUDA}" backward.cu forward.cu)
