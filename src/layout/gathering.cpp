#include "layout/gathering.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <optional>
#include <utility>

#include "layout/sharding.h"

namespace moebius {
namespace {

constexpr std::size_t kSmallestBlockBytes = 32;  // that Exchange::copy_blocks takes
constexpr std::size_t kLargestBlockBytes = std::size_t{16} << 10U;

// A GatherShape::Piece in bytes.
struct Rectangle {
  std::size_t first = 0;
  std::size_t lines = 0;
  std::size_t length = 0;
  std::size_t stride = 0;
  std::size_t whole_stride = 0;
};

// A tensor that could be gathered.
struct Candidate {
  Role role = Role::kQuery;
  std::array<std::optional<GatherShape>, kPlanes> shapes;
  std::array<std::array<std::size_t, kPlanes>, kLayouts.size()> bytes{};

  [[nodiscard]] std::size_t room_bytes() const {
    const auto& whole = bytes[static_cast<std::size_t>(Layout::kEp)];
    return std::transform_reduce(whole.begin(), whole.end(), std::size_t{0}, std::plus(),
                                 [](std::size_t plane) { return round_up(plane, Gathering::kAlignment); });
  }
};

Rectangle values_of(const Share& share, const Share& whole) {
  const std::size_t length = sizeof(Bf16) * share.columns.count;
  const std::size_t whole_stride = sizeof(Bf16) * whole.columns.count;
  return {.first = (whole_stride * share.rows.first) + (sizeof(Bf16) * share.columns.first),
          .lines = static_cast<std::size_t>(share.rows.count),
          .length = length,
          .stride = length,
          .whole_stride = whole_stride};
}

// `has_all_runs` if the share has whole lines of this plane.
Rectangle entries_of(const Share& share, const Plane& own, const Plane& whole, bool has_all_runs) {
  const std::size_t whole_stride = whole.band_stride;
  const std::size_t entry_bytes = whole.run_stride;
  return {.first = (whole_stride * (share.rows.first / kBand)) +
                   (has_all_runs ? 0 : entry_bytes * (share.columns.first / whole.run)),
          .lines = static_cast<std::size_t>(ceil_div(share.rows.count, kBand)),
          .length = has_all_runs ? whole_stride : entry_bytes * ceil_div(share.columns.count, whole.run),
          .stride = static_cast<std::size_t>(own.band_stride),
          .whole_stride = whole_stride};
}

// Nothing if the rectangles cannot be cut into blocks, as with a few runs of block scales.
std::optional<GatherShape> cut_into_blocks(std::vector<Rectangle> rectangles, int suppliers) {
  std::size_t block_bytes = kLargestBlockBytes;
  for (Rectangle& part : rectangles) {
    if (part.length == part.whole_stride) {
      part = {.first = part.first, .lines = 1, .length = part.lines * part.length};
    }
    for (const std::size_t bytes : {part.first, part.length, part.stride, part.whole_stride}) {
      block_bytes = std::gcd(block_bytes, bytes);
    }
  }
  if (block_bytes < kSmallestBlockBytes) {
    return std::nullopt;
  }
  const auto blocks = [&](std::size_t bytes) { return static_cast<int>(bytes / block_bytes); };
  GatherShape shape{.block_bytes = block_bytes, .stride = blocks(rectangles[0].whole_stride), .suppliers = suppliers};
  for (const Rectangle& part : rectangles) {
    shape.pieces.push_back(
        {blocks(part.first), static_cast<int>(part.lines), blocks(part.length), blocks(part.stride)});
  }
  return shape;
}

std::optional<Candidate> candidate_of(const ModelSpec& model, const Sharding& sharding, const Tensor& tensor) {
  const Packing own = pack_share(model, sharding, tensor, Layout::kTp);
  const Packing all = pack_share(model, sharding, tensor, Layout::kEp);
  if (own.bytes[0] == all.bytes[0]) {
    return std::nullopt;
  }
  const Share whole = padded_share_of(model, sharding, tensor, 0, Layout::kEp);
  Candidate candidate{.role = tensor.role, .bytes = {own.bytes, all.bytes}};
  for (int plane = 0; const auto member : {&Packed::codes, &Packed::scales, &Packed::row_scales}) {
    std::vector<Rectangle> rectangles;
    int suppliers = 0;
    for (int rank = 0; rank < sharding.ranks && all.bytes[plane] > 0; ++rank) {
      const Share share = padded_share_of(model, sharding, tensor, rank, Layout::kTp);
      const bool has_all_runs = share.columns == whole.columns || member == &Packed::row_scales;
      // No row scale is loaded into a share that is all padding.
      suppliers += member == &Packed::row_scales && share.columns.first >= tensor.columns ? 0 : 1;
      rectangles.push_back(tensor.format.is_quantized()
                               ? entries_of(share, own.packed.*member, all.packed.*member, has_all_runs)
                               : values_of(share, whole));
    }
    if (!rectangles.empty()) {
      candidate.shapes[plane] = cut_into_blocks(std::move(rectangles), suppliers);
      if (!candidate.shapes[plane]) {
        return std::nullopt;
      }
    }
    ++plane;
  }
  return candidate;
}

// The layer's matrices that TP divides, other than experts. Vectors are too small to matter.
std::vector<Candidate> candidates_of(const ModelSpec& model, const Sharding& sharding, int layer) {
  std::vector<Candidate> candidates;
  for (const TensorKind& kind : tensor_kinds()) {
    if ((kind.scope == Scope::kLayer || kind.scope == Scope::kMlp) && kind.is_linear() && kind.exists(model, layer)) {
      if (auto candidate = candidate_of(model, sharding, describe_tensor(model, kind.role, layer))) {
        candidates.push_back(std::move(*candidate));
      }
    }
  }
  return candidates;
}

// As many as fit in `room_bytes`.
std::vector<Candidate> take_fitting(std::vector<Candidate> candidates, std::size_t room_bytes) {
  std::vector<Candidate> taken;
  for (Candidate& candidate : candidates) {
    if (candidate.room_bytes() <= room_bytes) {
      room_bytes -= candidate.room_bytes();
      taken.push_back(std::move(candidate));
    }
  }
  return taken;
}

// Plane by plane, so that those which adjoin elsewhere do here.
void add_layer(const std::vector<Candidate>& taken, int mixer, Gathering& gathering) {
  std::vector<GatheredTensor>& tensors = gathering.layers.emplace_back(taken.size());
  std::array<std::size_t, kLayouts.size()> ends{};
  for (int plane = 0; plane < kPlanes; ++plane) {
    for (std::size_t i = 0; i < taken.size(); ++i) {
      tensors[i].role = taken[i].role;
      const std::optional<GatherShape>& shape = taken[i].shapes[plane];
      if (!shape) {
        continue;
      }
      std::vector<GatherShape>& shapes = gathering.shapes;
      tensors[i].shapes[plane] = static_cast<int>(std::ranges::find(shapes, *shape) - shapes.begin());
      if (std::cmp_equal(tensors[i].shapes[plane], shapes.size())) {
        shapes.push_back(*shape);
      }
      for (std::size_t layout = 0; layout < ends.size(); ++layout) {
        std::size_t& offset = tensors[i].offsets[layout][plane];
        offset = tensor_kind(taken[i].role).adjoins ? ends[layout] : round_up(ends[layout], Gathering::kAlignment);
        ends[layout] = offset + taken[i].bytes[layout][plane];
        gathering.rooms[mixer][layout] = std::max(gathering.rooms[mixer][layout], ends[layout]);
      }
    }
  }
}

}  // namespace

GatherShape::Turns GatherShape::sent(Layout layout, int from, int to) const {
  const int blocks = pieces[from].lines * pieces[from].length;
  if (layout == Layout::kTp || (to < suppliers && pieces[to] == pieces[from])) {
    return {.end = from == to ? blocks : 0};
  }
  if (from >= suppliers) {
    return {};
  }
  const auto loaded = std::span(pieces).first(suppliers);
  return {.first = from - static_cast<int>(std::ranges::find(loaded, pieces[from]) - loaded.begin()),
          .end = blocks,
          .step = static_cast<int>(std::ranges::count(loaded, pieces[from]))};
}

const GatheredTensor* Gathering::find(Role role, int layer) const {
  const std::span<const GatheredTensor> tensors = of(layer);
  const auto found = std::ranges::find(tensors, role, &GatheredTensor::role);
  return found == tensors.end() ? nullptr : &*found;
}

std::size_t Gathering::most_blocks() const {
  return std::transform_reduce(shapes.begin(), shapes.end(), std::size_t{0}, std::plus(),
                               [](const GatherShape& shape) { return shape.most_blocks(); });
}

std::size_t Gathering::bytes_sent(int rank, Range moved) const {
  std::vector<std::size_t> of_shape;
  for (const GatherShape& shape : shapes) {
    std::size_t blocks = 0;
    for (int to = 0; to < std::ssize(shape.pieces); ++to) {
      const GatherShape::Turns turns = shape.sent(Layout::kEp, rank, to);
      blocks += to == rank ? 0 : ceil_div(std::max(turns.end - turns.first, 0), turns.step);
    }
    of_shape.push_back(shape.block_bytes * blocks);
  }
  std::size_t bytes = 0;
  for (int layer = moved.first; layer < moved.end(); ++layer) {
    for (const GatheredTensor& tensor : of(layer)) {
      for (const int shape : tensor.shapes) {
        bytes += shape == GatheredTensor::kNoPlane ? 0 : of_shape[shape];
      }
    }
  }
  return bytes;
}

// A mixer's layers all have the same room, which is what its median layer needs. So the MLPs of a few dense layers stay
// whole, and do not cost every other layer their size.
Gathering plan_gathering(const ModelSpec& model, const Sharding& sharding) {
  std::vector<std::vector<Candidate>> candidates;
  std::vector<std::vector<std::size_t>> needs(model.mixers.size());
  for (int layer = 0; layer < model.layers; ++layer) {
    std::size_t& need = needs[model.mixer_index(layer)].emplace_back();
    for (const Candidate& candidate : candidates.emplace_back(candidates_of(model, sharding, layer))) {
      need += candidate.room_bytes();
    }
  }
  std::ranges::for_each(needs, std::ranges::sort);
  Gathering gathering;
  gathering.rooms.resize(model.mixers.size());
  for (int layer = 0; layer < model.layers; ++layer) {
    const int mixer = model.mixer_index(layer);
    add_layer(take_fitting(std::move(candidates[layer]), needs[mixer][needs[mixer].size() / 2]), mixer, gathering);
  }
  return gathering;
}

}  // namespace moebius
