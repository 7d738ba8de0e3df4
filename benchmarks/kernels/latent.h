// Benchmarks of latent attention. Their weights have the given format.
#pragma once

#include "base/number_format.h"

namespace moebius::cuda {

void time_dense_latents(const Format& format);
void time_sparse_latents(const Format& format);

}  // namespace moebius::cuda
