// How Hopper's copy engine sees a matrix, or many experts'.
#pragma once

#include <cuda.h>

#include "device/operands.h"

namespace moebius::cuda {

// [expert][row][column], in swizzled boxes of 64 columns.
CUtensorMap map_bf16(const Matrix& matrix, int experts, int box_rows);

// The codes of a quantized matrix, as [expert][band][eight rows][piece][128 bytes]. A box has 64 rows.
CUtensorMap map_codes(const Matrix& matrix, int experts, int box_pieces);

}  // namespace moebius::cuda
