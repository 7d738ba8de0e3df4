find_package(nlohmann_json REQUIRED)
moebius_layer(USES moebius::base PRIVATE nlohmann_json::nlohmann_json)
# It changes no result. Without it, GCC does not vectorise the conversion to FP8.
target_compile_options(moebius_model PRIVATE -fno-trapping-math)
