// Writes a piece of a quantized matrix in the layout that kernels read.
#pragma once

#include "base/packed_matrix.h"
#include "model/quantized/piece.h"

namespace moebius {

// `rows` and `columns` are the matrix's, and lie within the piece. They start at a band and a run, which is where
// `target` starts. Every entry of codes that they touch is written whole, but not every one of scales.
void repack(const QuantizedPiece& piece, Range rows, Range columns, const Packed& target);

}  // namespace moebius
