// The one place that knows which back ends were built in, and picks one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "device/backend.h"

namespace moebius {

enum class DeviceChoice : std::uint8_t { kAuto, kCuda, kCpu };

// kAuto takes CUDA if a GPU is visible. A GPU that cannot be used is an Error, never a reason to take the CPU.
// The first of several processes has the others make theirs too, so there can be only one such back end at a time.
std::unique_ptr<Backend> make_backend(DeviceChoice choice, const BackendOptions& options);
bool picks_gpu(DeviceChoice choice);
// How many ranks that back end has unless it is told. Throws as make_backend does if there is no such device.
int default_ranks(DeviceChoice choice);

// For a trainer's tensors. Throws an Error in a build without CUDA.
void read_gpu_memory(int card, const void* source, std::span<std::byte> target);

std::string_view version();
// Such as "moebius 0.1.0 (with CUDA, 2 GPUs visible)".
std::string describe_build();

}  // namespace moebius
