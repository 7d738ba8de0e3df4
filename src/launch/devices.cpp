#include "launch/devices.h"

#include <algorithm>
#include <bit>

#include "backend/cpu/cpu_backend.h"
#include "base/error.h"
#include "base/limits.h"

#if MOEBIUS_CUDA
#include "backend/cuda/cuda_backend.h"
#endif

namespace moebius {

std::string_view version() { return MOEBIUS_VERSION; }

#if MOEBIUS_CUDA

bool picks_gpu(DeviceChoice choice) { return choice != DeviceChoice::kCpu && count_cuda_devices() > 0; }

std::unique_ptr<Backend> make_backend(DeviceChoice choice, const BackendOptions& options) {
  if (picks_gpu(choice)) {
    return make_cuda_backend(options);
  }
  if (choice == DeviceChoice::kCuda) {
    throw Error("no NVIDIA GPU is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu");
  }
  return make_cpu_backend(options);
}

int default_ranks(DeviceChoice choice) {
  // Asking CUDA's back end would leave a context on cards that may go unused.
  if (picks_gpu(choice)) {
    return static_cast<int>(std::bit_floor(static_cast<unsigned>(std::min(count_cuda_devices(), kMaxLocalRanks))));
  }
  return make_backend(choice, {})->ranks();
}

void read_gpu_memory(int card, const void* source, std::span<std::byte> target) {
  read_cuda_memory(card, source, target);
}

std::string describe_build() {
  std::string gpus;
  try {
    const int count = count_cuda_devices();
    gpus = std::to_string(count) + (count == 1 ? " GPU visible" : " GPUs visible");
  } catch (const Error& error) {
    gpus = std::string("but ") + error.what();
  }
  return "moebius " MOEBIUS_VERSION " (with CUDA, " + gpus + ")";
}

#else

bool picks_gpu(DeviceChoice /*choice*/) { return false; }

std::unique_ptr<Backend> make_backend(DeviceChoice choice, const BackendOptions& options) {
  if (choice == DeviceChoice::kCuda) {
    throw Error("this binary was built without CUDA: rebuild with `MOEBIUS_CUDA=1 scripts/build`, or use --device cpu");
  }
  return make_cpu_backend(options);
}

int default_ranks(DeviceChoice choice) { return make_backend(choice, {})->ranks(); }

void read_gpu_memory(int /*card*/, const void* /*source*/, std::span<std::byte> /*target*/) {
  throw Error("this build has no CUDA, and cannot read a GPU's tensors: move them to the CPU");
}

std::string describe_build() { return "moebius " MOEBIUS_VERSION " (without CUDA)"; }

#endif

}  // namespace moebius
