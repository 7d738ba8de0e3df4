enable_language(C)  # some crates hold C code
find_program(CARGO cargo REQUIRED)
set(MOEBIUS_CARGO_DIR "${PROJECT_SOURCE_DIR}/.env/cargo" CACHE PATH "Cargo's output, which build folders share")

cmake_path(GET CARGO PARENT_PATH rust_bin)
string(TOUPPER "CARGO_TARGET_${CMAKE_SYSTEM_PROCESSOR}_UNKNOWN_LINUX_GNU_LINKER" linker_variable)
set(cargo
  "${CMAKE_COMMAND}" -E env "RUST_BIN=${rust_bin}" "CARGO_TARGET_DIR=${MOEBIUS_CARGO_DIR}"
  "CC=${CMAKE_C_COMPILER}" "AR=${CMAKE_AR}" "${linker_variable}=${CMAKE_C_COMPILER}"
  "${CMAKE_CURRENT_SOURCE_DIR}/cargo" --quiet)

set(library "${MOEBIUS_CARGO_DIR}/release/libmoebius_bridge.a")
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.rs)
add_custom_command(
  OUTPUT "${library}"
  COMMAND ${cargo} build --locked --release
  DEPENDS Cargo.toml crates.lock ${sources}
  COMMENT "Building the Rust bridge"
  USES_TERMINAL VERBATIM)
add_custom_target(moebius_bridge_build DEPENDS "${library}")

add_library(moebius_bridge INTERFACE)
moebius_link_headers(include_root)
target_include_directories(moebius_bridge INTERFACE "${include_root}")
add_dependencies(moebius_bridge moebius_bridge_build)
target_link_libraries(moebius_bridge INTERFACE "${library}" Threads::Threads ${CMAKE_DL_LIBS} m rt util)
target_link_options(moebius_bridge INTERFACE LINKER:--gc-sections)

add_custom_target(clippy
  COMMAND ${cargo} clippy --locked --release -- --deny warnings
  USES_TERMINAL VERBATIM)

# exports.h is committed and only checked here, because cbindgen would add 45 seconds of CPU time to a first build.
add_custom_target(cbindgen
  COMMAND ${cargo} run --locked --release --package moebius-declare | diff "${CMAKE_CURRENT_SOURCE_DIR}/exports.h" -
  USES_TERMINAL VERBATIM)
