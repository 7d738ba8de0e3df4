find_package(hwy CONFIG REQUIRED)
moebius_test(hwy::hwy moebius::cpu)
