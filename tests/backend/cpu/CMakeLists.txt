moebius_test(moebius::cpu)
