add_library(poolgrad_fast STATIC fast.cc)
target_link_libraries(poolgrad_fast PRIVATE poolgrad_core)
