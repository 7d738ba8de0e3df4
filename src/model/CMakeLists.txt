find_package(nlohmann_json REQUIRED)
moebius_layer(USES moebius::base PRIVATE nlohmann_json::nlohmann_json)
# It changes no result. Without it, GCC does not vectorise the conversion to FP8.
target_compile_options(moebius_model PRIVATE -fno-trapping-math)

# Each file in families/ is named after a model_type, and defines a function of that name.
file(GLOB families CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/families" families/*.cpp)
list(TRANSFORM families REPLACE "(.*)\\.cpp" "MOEBIUS_FAMILY(\\1)\n")
list(JOIN families "" families)
file(CONFIGURE OUTPUT generated/families.inc CONTENT "${families}")
target_include_directories(moebius_model PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/generated")
