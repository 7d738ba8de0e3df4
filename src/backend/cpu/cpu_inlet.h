// An inlet in the host's memory, whose queue does its work on the spot.
#pragma once

#include <memory>

#include "device/inlet.h"

namespace moebius::cpu {

std::unique_ptr<Inlet> make_cpu_inlet();

}  // namespace moebius::cpu
