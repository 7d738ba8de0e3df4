moebius_test(moebius::check moebius::cpu)
