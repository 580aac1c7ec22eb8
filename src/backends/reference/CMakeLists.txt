regard_library_part(regard_reference backward.cpp forward.cpp head.cpp reference.cpp)
if(OpenMP_CXX_FOUND)
  target_link_libraries(regard_reference PUBLIC OpenMP::OpenMP_CXX)
endif()
