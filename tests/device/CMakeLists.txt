moebius_test(moebius_test_support)
target_compile_options(test_device PRIVATE -O3)  # its reference computations are long
