cmake_minimum_required(VERSION 3.18)
project(headrace_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

set(SANITIZE "" CACHE STRING "The value of -fsanitize, for the builds of `make sanitize`")
set(PROGRAM "" CACHE FILEPATH "The source of a program to build in place of each module, for `make test-arm`")

find_package(Threads REQUIRED)
if(NOT PROGRAM)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
endif()

# One extension module for each instruction level. In a shared module the linker could give every
# level the AVX-512 copy of an inline function.
function(add_level level)
  if(PROGRAM)
    add_executable(_${level} ${PROGRAM})
  else()
    nanobind_add_module(_${level} NOMINSIZE module.cpp)
  endif()
  target_compile_definitions(_${level} PRIVATE LEVEL=${level} MODULE=_${level})
  # Contraction stays off: the compiler could fuse a multiply and an add at one level or in one tile
  # shape and not in another, and the bits would differ.
  target_compile_options(_${level} PRIVATE -O3 -Wall -ffp-contract=off -fno-strict-aliasing ${ARGN})
  # GCC 12 raises these inside its own intrinsics headers.
  target_compile_options(_${level} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)
  target_include_directories(_${level} PRIVATE .)
  if(SANITIZE)
    target_compile_options(_${level} PRIVATE -g1 -fsanitize=${SANITIZE} -fno-sanitize-recover=all)
    if(SANITIZE STREQUAL thread)
      # Its checks are so slow that a tile has to stay in registers.
      target_compile_options(_${level} PRIVATE -O1)
    else()
      # Tiles stay calls: flattened, each of their many copies would be instrumented, which takes minutes.
      target_compile_options(_${level} PRIVATE -Og -Dflatten=unused)
    endif()
    target_link_options(_${level} PRIVATE -fsanitize=${SANITIZE})
  endif()
  target_link_libraries(_${level} PRIVATE Threads::Threads)
  install(TARGETS _${level} LIBRARY DESTINATION headrace/models/kernels/native)
endfunction()

add_level(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  add_level(avx2 ${avx2})
  add_level(avx_vnni ${avx2} -mavxvnni)
  add_level(avx512 ${avx512})
  add_level(avx512_vnni ${avx512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_level(neon -DUSE_NEON)
  add_level(neon_dotprod -DUSE_NEON -DUSE_DOTPROD -march=armv8.2-a+dotprod)
endif()
