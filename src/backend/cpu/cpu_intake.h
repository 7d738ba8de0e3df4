// On the CPU, device memory is the host's, and weights are placed on the spot.
#pragma once

#include <memory>

#include "device/intake.h"

namespace moebius::cpu {

std::unique_ptr<Intake> make_intake();

}  // namespace moebius::cpu
