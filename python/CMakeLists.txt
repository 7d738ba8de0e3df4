# The target moebius_python is the module and the command. `cmake --install BUILD --component python --prefix FOLDER`
# then makes FOLDER/moebius, the whole package, which needs nothing of the toolchain.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)
find_program(PATCHELF patchelf REQUIRED)

set(CMAKE_EXPORT_COMPILE_COMMANDS OFF)  # nanobind's own sources are not ours to lint
file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(moebius_module STABLE_ABI NB_SUPPRESS_WARNINGS PROTECT_STACK ${sources})
set_target_properties(moebius_module PROPERTIES OUTPUT_NAME _core EXPORT_COMPILE_COMMANDS ON)
target_compile_definitions(moebius_module PRIVATE MOEBIUS_VERSION="${PROJECT_VERSION}")
# The headers of the server and the command line are out of reach, since only a linked layer's can be included.
target_link_libraries(moebius_module PRIVATE moebius::launch moebius::frontend moebius::engine)
target_link_options(moebius_module PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/native/exports.map")

add_custom_target(moebius_python)
add_dependencies(moebius_python moebius_module moebius)

install(DIRECTORY moebius DESTINATION . COMPONENT python PATTERN __pycache__ EXCLUDE)
cmake_path(GET PATCHELF PARENT_PATH toolchain_bin)
install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND
  \"${Python_EXECUTABLE}\" \"${CMAKE_CURRENT_SOURCE_DIR}/packaging/bundle.py\" \"$<TARGET_FILE:moebius_module>\"
  \"$<TARGET_FILE:moebius>\" \"${toolchain_bin}/..\" \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/moebius\")" COMPONENT python)
