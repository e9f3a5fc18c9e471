add_library(poolgrad_trial STATIC compare.cc draw.cc)
target_link_libraries(poolgrad_trial PUBLIC poolgrad_kernels)

if(POOLGRAD_TESTS)
  add_executable(kernel_test kernel_test.cc)
  target_link_libraries(kernel_test PRIVATE poolgrad_trial)
endif()

if(POOLGRAD_FUZZER)
  add_executable(kernel_fuzzer kernel_fuzzer.cc)
  target_link_libraries(kernel_fuzzer PRIVATE poolgrad_trial)
  target_link_options(kernel_fuzzer PRIVATE -fsanitize=fuzzer)
endif()
