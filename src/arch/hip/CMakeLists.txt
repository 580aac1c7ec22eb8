# Finding devices needs no toolchain, so `regard check` can always do it.
regard_component(regard_hip_runtime api.cpp runtime.cpp)
target_link_libraries(regard_hip_runtime PUBLIC ${CMAKE_DL_LIBS})

if(REGARD_WITH_TILE_HIP OR REGARD_WITH_HIP_TESTS)
  regard_component(regard_hip_launcher code_objects.cpp launcher.cpp)
  target_link_libraries(regard_hip_launcher PUBLIC ZLIB::ZLIB)
endif()
