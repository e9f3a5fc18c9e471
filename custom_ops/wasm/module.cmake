# The JavaScript package's module. Its loader comes twice, since bundlers trip over the one for Node.

add_library(poolgrad_exports OBJECT wasm/exports.cc wasm/pool.cc)

foreach(platform IN ITEMS node web)
  add_executable(kernels_${platform} $<TARGET_OBJECTS:poolgrad_exports>)
  set_target_properties(kernels_${platform} PROPERTIES OUTPUT_NAME kernels RUNTIME_OUTPUT_DIRECTORY ${platform})
  target_link_libraries(kernels_${platform} PRIVATE poolgrad_kernels)
  # conda-forge's wasm-opt, which -O2 would call, is too old for its compiler.
  target_link_options(kernels_${platform} PRIVATE
    -O1 -pthread -fwasm-exceptions --no-entry -Wno-pthreads-mem-growth
    -sEXPORT_ES6 -sFILESYSTEM=0 -sDYNAMIC_EXECUTION=0 -sASSERTIONS=0
    -sALLOW_MEMORY_GROWTH -sMAXIMUM_MEMORY=4GB -sSTACK_SIZE=1MB -sPTHREAD_POOL_SIZE_STRICT=0
    -sEXPORTED_RUNTIME_METHODS=wasmMemory,UTF8ToString)
endforeach()
target_link_options(kernels_node PRIVATE -sENVIRONMENT=node)
target_link_options(kernels_web PRIVATE -sENVIRONMENT=web,worker)

if(POOLGRAD_TESTS)
  add_link_options(-O1 -pthread -fwasm-exceptions -sALLOW_MEMORY_GROWTH -sSTACK_SIZE=1MB -sEXIT_RUNTIME
    -sPROXY_TO_PTHREAD -Wno-pthreads-mem-growth)
  add_subdirectory(../tests/custom_ops/native tests)
endif()
