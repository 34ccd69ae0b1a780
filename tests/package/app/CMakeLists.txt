cmake_minimum_required(VERSION 3.10)
project(app CXX)
set(CMAKE_CXX_STANDARD 11)

find_package(flow 0.1 REQUIRED)

add_executable(dms dms.cpp)
target_link_libraries(dms flow::flow)

add_executable(hmi hmi.cpp)
target_link_libraries(hmi flow::static)
