find_package(indicators REQUIRED)
find_package(spdlog REQUIRED)

moebius_layer(USES moebius::engine moebius::frontend moebius::hub
              PRIVATE moebius::cpu indicators::indicators spdlog::spdlog)

# On one file alone, so that builds with and without CUDA share every other object in the compiler's cache.
set_property(SOURCE devices.cpp PROPERTY COMPILE_DEFINITIONS MOEBIUS_VERSION="${PROJECT_VERSION}"
             MOEBIUS_CUDA=$<BOOL:${MOEBIUS_CUDA}>)
if(MOEBIUS_CUDA)
  target_link_libraries(moebius_launch PRIVATE moebius::cuda)
endif()
