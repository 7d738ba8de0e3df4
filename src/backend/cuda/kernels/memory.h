// Kernels that write what a step takes as given: inputs, tables and weights.
#pragma once

#include <cstddef>

#include "backend/cuda/queue.h"
#include "device/operands.h"

namespace moebius::cuda {

// Either side may be pinned host memory. Both, and the size, are multiples of four bytes.
void copy_words(Queue& queue, void* target, const void* source, std::size_t bytes);
void write_table(Queue& queue, std::int32_t* table, const TableWrite* writes, int count);
void fill_dummy(Queue& queue, const DummyFill& fill);

// Only reads, as fast as the card can. The size is a multiple of 32 KiB.
void read_through(Queue& queue, void* data, std::size_t bytes);

}  // namespace moebius::cuda
