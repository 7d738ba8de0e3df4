// Tests a machine with a model of dummy weights: that its ranks compute together what one computes alone, bit for bit
// the same every time, and through switches. Ranks on one card cannot show a fault of the links or of memory ordering;
// this can.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "device/backend.h"

namespace moebius {

struct Finding {
  std::string subject;
  bool good = true;
  std::string detail;
};

// Makes a back end of that many ranks, or of as many as are to be tested if that is 0.
using BackendMaker = std::function<std::unique_ptr<Backend>(int ranks)>;

// Tells each finding as it is made, and returns whether all were good. An Error is a bad finding, and the last.
// The repeated runs take about `stress_seconds` in all.
bool check_machine(const BackendMaker& make_backend, double stress_seconds,
                   const std::function<void(const Finding&)>& tell);

}  // namespace moebius
