regard_library_part(regard_cudnn cudnn.cpp edges.cu graph.cpp library.cpp limits.cpp translation.cpp)
target_link_libraries(regard_cudnn PUBLIC regard_cuda_runtime ${CMAKE_DL_LIBS} PRIVATE Cudnn::headers)
target_compile_definitions(regard_cudnn PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
set_target_properties(regard_cudnn PROPERTIES CUDA_ARCHITECTURES "80;90-real;100-real;120-real")
# The front end is large, and runs mostly when a graph is first built.
set_source_files_properties(graph.cpp PROPERTIES COMPILE_OPTIONS -Og)
