cmake_minimum_required(VERSION 3.25)
project(user LANGUAGES CXX)

find_package(refleet REQUIRED)
add_executable(convnet convnet.cpp)
target_link_libraries(convnet PRIVATE refleet::refleet)
