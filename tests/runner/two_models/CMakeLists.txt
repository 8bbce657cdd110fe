cmake_minimum_required(VERSION 3.16)
project(two_models LANGUAGES CXX)

add_subdirectory(first)
add_subdirectory(run)
add_executable(app app.cpp)
target_link_libraries(app PRIVATE nncompiler::first nncompiler::run)
