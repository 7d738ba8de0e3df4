cmake_minimum_required(VERSION 3.25)
project(moebius VERSION 0.1.0 LANGUAGES CXX)

option(MOEBIUS_CUDA "Build the CUDA back end" OFF)
option(MOEBIUS_TESTS "Build the tests" OFF)
option(MOEBIUS_PYTHON "Build the Python module" OFF)
set(MOEBIUS_SANITIZERS "" CACHE STRING "What to pass to -fsanitize, such as address,undefined")
set(MOEBIUS_EDITED_FOLDER "" CACHE STRING "A folder of src/ to optimise less, so that it compiles in half the time")

# Most of a file's compile time goes to the library templates that it shares with its neighbours. So each folder is
# compiled as one unit, and private names must differ within a folder.
option(CMAKE_UNITY_BUILD "Compile each folder's C++ as one unit" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_UNITY_BUILD_RELOCATABLE ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
# Or position-independent code could inline no function that other files can see.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>")

if(MOEBIUS_SANITIZERS)
  set(sanitizer_options -fsanitize=${MOEBIUS_SANITIZERS} -fno-sanitize-recover=all -O1 -g1 -fno-omit-frame-pointer
                        -UNDEBUG -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${MOEBIUS_SANITIZERS})
endif()

set(THREADS_PREFER_PTHREAD_FLAG ON)  # as CUDA has it, so that builds with and without share the compiler's cache
find_package(Threads REQUIRED)
find_path(BOOST_HEADERS boost/beast.hpp REQUIRED)  # the headers-only package has no CMake files
add_library(boost_headers INTERFACE)
target_include_directories(boost_headers SYSTEM INTERFACE "${BOOST_HEADERS}")
target_compile_definitions(boost_headers INTERFACE BOOST_ASIO_NO_DEPRECATED)
include(cmake/Layers.cmake)

set(layers base model bridge text hub device network collective layout schedule backend/cpu backend/cuda_memory runtime
           engine bench check frontend launch http server cli)
if(MOEBIUS_CUDA)
  enable_language(CUDA)
  list(INSERT layers 0 backend/cuda)
endif()
foreach(layer IN LISTS layers)
  add_subdirectory(src/${layer})
endforeach()

if(MOEBIUS_PYTHON)
  add_subdirectory(python)
endif()

if(MOEBIUS_TESTS)
  enable_testing()
  add_subdirectory(tests)
  if(MOEBIUS_CUDA)
    add_subdirectory(benchmarks/kernels)
  endif()
endif()
