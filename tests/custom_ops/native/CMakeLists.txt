# Each file in families/ says how to draw its operators' trials, and registers itself.
file(GLOB family_sources CONFIGURE_DEPENDS families/*.cc)
add_library(poolgrad_trial OBJECT compare.cc draw.cc tensor.cc ${family_sources})
target_include_directories(poolgrad_trial PUBLIC .)
target_precompile_headers(poolgrad_trial PRIVATE <functional> <memory> <random> <string> <variant> <vector>)

if(POOLGRAD_TESTS)
  add_executable(kernel_test kernel_test.cc)
  target_link_libraries(kernel_test PRIVATE poolgrad_trial poolgrad_kernels)
endif()

if(POOLGRAD_FUZZER)
  add_executable(kernel_fuzzer kernel_fuzzer.cc)
  target_link_libraries(kernel_fuzzer PRIVATE poolgrad_trial poolgrad_kernels)
  target_link_options(kernel_fuzzer PRIVATE -fsanitize=fuzzer)
endif()
