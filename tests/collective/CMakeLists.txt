moebius_test(moebius::collective)
