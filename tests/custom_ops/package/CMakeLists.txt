# An app that finds the installed package.
cmake_minimum_required(VERSION 3.24)
project(app LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(onnx_poolgrad 0.1 REQUIRED)
add_executable(train ../../../models/apps/cpp/train.cc)
target_link_libraries(train PRIVATE onnx_poolgrad::onnx_poolgrad ${CMAKE_DL_LIBS})
