#include "frontend/pickle/torch_tensors.h"

#include <algorithm>
#include <cstring>
#include <format>

#include "base/error.h"

namespace moebius {
namespace {

// The arguments of rebuild_cuda_tensor.
enum RebuildArgument : std::uint8_t {
  kShapeArgument = 1,
  kStridesArgument,
  kElementOffsetArgument,
  kDtypeArgument = 5,
  kDeviceArgument,
  kHandleArgument,
  kStorageBytesArgument,
  kStorageOffsetArgument,
  kCounterFileArgument = 11,
  kCounterIndexArgument,
  kEventArgument,
  kNeedsEventArgument,
  kRebuildArguments,
};

const PickleValue& of_kind(const PickleValue* value, PickleValue::Kind kind, std::string_view what,
                           std::string_view expected) {
  if (value == nullptr || value->kind != kind) {
    throw Error(std::format("{} is missing from the pickle, or is not {}", what, expected));
  }
  return *value;
}

SharedHandle handle_from(std::string_view bytes) {
  SharedHandle handle;
  if (bytes.size() != handle.size()) {
    throw Error(std::format("a CUDA IPC handle has {} bytes, not {}", handle.size(), bytes.size()));
  }
  std::memcpy(handle.data(), bytes.data(), handle.size());
  return handle;
}

// torch puts a version and a kind before CUDA's handle, except in old releases.
SharedHandle allocation_from(std::string_view bytes) {
  if (bytes.size() == sizeof(SharedHandle) || bytes.size() < 2) {
    return handle_from(bytes);
  }
  if (bytes[1] != 'c') {
    throw Error(
        "a tensor lies in one of torch's expandable segments, which cannot be mapped; run the trainer without "
        "expandable_segments in PYTORCH_CUDA_ALLOC_CONF");
  }
  return handle_from(bytes.substr(2));
}

std::span<const PickleValue* const> rebuild_arguments(const PickleValue& value) {
  const bool is_call = value.kind == PickleValue::Kind::kCall;
  const bool is_pair = value.kind == PickleValue::Kind::kList && value.items.size() == 2;
  const auto arguments = pickled_list(is_call || is_pair ? value.items[1] : &value, "a tensor");
  if (arguments.size() != kRebuildArguments ||
      (is_call && !value.calls("rebuild_cuda_tensor") && !value.calls("_rebuild_cuda_tensor_modified"))) {
    throw Error("a tensor is not shared by CUDA IPC; put it on a GPU, and pickle it with torch's ForkingPickler");
  }
  return arguments;
}

SharedStorage storage_from(std::span<const PickleValue* const> arguments) {
  using Kind = PickleValue::Kind;
  SharedStorage storage{.bytes = pickled_count(arguments[kStorageBytesArgument], "a storage's size")};
  if (storage.bytes == 0) {
    return storage;
  }
  storage.allocation = allocation_from(of_kind(arguments[kHandleArgument], Kind::kBytes, "a handle", "bytes").text);
  storage.offset = pickled_count(arguments[kStorageOffsetArgument], "a storage's offset");
  storage.counter_file = pickled_name(arguments[kCounterFileArgument], "a counter's file");
  storage.counter_index = pickled_count(arguments[kCounterIndexArgument], "a counter's index");
  if (pickled_count(arguments[kNeedsEventArgument], "the need for an event") != 0) {
    storage.written = handle_from(of_kind(arguments[kEventArgument], Kind::kBytes, "an event", "bytes").text);
  }
  return storage;
}

}  // namespace

std::span<const PickleValue* const> pickled_list(const PickleValue* value, std::string_view what) {
  return of_kind(value, PickleValue::Kind::kList, what, "a list").items;
}

std::uint64_t pickled_count(const PickleValue* value, std::string_view what) {
  constexpr std::int64_t kLargest = std::int64_t{1} << 48U;  // so that sums, and products with an element's size, fit
  const std::int64_t count = of_kind(value, PickleValue::Kind::kInteger, what, "an integer").integer;
  if (count < 0 || count > kLargest) {
    throw Error(std::format("{} is {} in the pickle, which is out of range", what, count));
  }
  return count;
}

std::string pickled_name(const PickleValue* value, std::string_view what) {
  constexpr std::size_t kLongest = 256;
  const bool is_bytes = value != nullptr && value->kind == PickleValue::Kind::kBytes;
  const std::string_view name = is_bytes ? value->text : of_kind(value, PickleValue::Kind::kText, what, "text").text;
  if (name.size() > kLongest) {
    throw Error(std::format("{} has over {} bytes", what, kLongest));
  }
  return std::string(name);
}

std::vector<std::uint64_t> pickled_shape(const PickleValue* value) {
  constexpr std::size_t kMostAxes = 8;
  if (value != nullptr && value->calls("Size") && value->items[1]->items.size() == 1) {
    value = value->items[1]->items[0];
  }
  const auto sizes = pickled_list(value, "a shape");
  if (sizes.size() > kMostAxes) {
    throw Error(std::format("a tensor has over {} axes", kMostAxes));
  }
  std::vector<std::uint64_t> shape;
  for (const PickleValue* size : sizes) {
    shape.push_back(pickled_count(size, "a size"));
  }
  return shape;
}

std::string pickled_dtype(const PickleValue* value) {
  return pickled_name(of_kind(value, PickleValue::Kind::kName, "a dtype", "one of torch's").items[1], "a dtype");
}

PickledTensor read_pickled_tensor(const PickleValue& value) {
  const auto arguments = rebuild_arguments(value);
  PickledTensor tensor{.dtype = pickled_dtype(arguments[kDtypeArgument]),
                       .shape = pickled_shape(arguments[kShapeArgument]),
                       .storage = storage_from(arguments)};
  const std::uint64_t element_bytes = torch_element_bytes(tensor.dtype);
  tensor.offset = element_bytes * pickled_count(arguments[kElementOffsetArgument], "a tensor's offset");
  const std::vector<std::uint64_t> strides = pickled_shape(arguments[kStridesArgument]);
  const std::uint64_t room = tensor.storage.bytes - std::min(tensor.offset, tensor.storage.bytes);
  tensor.bytes = std::ranges::count(tensor.shape, 0U) > 0 ? 0 : element_bytes;
  for (std::size_t axis = tensor.shape.size(); tensor.bytes > 0 && axis-- > 0; tensor.bytes *= tensor.shape[axis]) {
    if (strides.size() != tensor.shape.size() ||
        (tensor.shape[axis] > 1 && strides[axis] * element_bytes != tensor.bytes)) {
      throw Error("a tensor is not contiguous; send its contiguous()");
    }
    if (tensor.shape[axis] > room / tensor.bytes) {
      throw Error("a tensor passes the end of its storage");
    }
  }
  if (arguments[kDeviceArgument]->kind == PickleValue::Kind::kText) {
    tensor.card_uuid = pickled_name(arguments[kDeviceArgument], "a GPU's UUID");
  }
  return tensor;
}

}  // namespace moebius
