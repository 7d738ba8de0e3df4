// An inlet on a whole card, however many ranks share that.
#pragma once

#include <memory>

#include "device/inlet.h"

namespace moebius::cuda {

std::unique_ptr<Inlet> make_cuda_inlet(int card);

}  // namespace moebius::cuda
