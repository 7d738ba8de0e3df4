#include "model/weight_names.h"

#include <format>

#include "model/family.h"

namespace moebius {
namespace {

WeightName name_expert(const ModelSpec& model, const Tensor& tensor, const std::string& layer, const ExpertForm& form) {
  const std::uint64_t experts = model.experts;
  const std::uint64_t width = model.expert_width;
  const std::uint64_t hidden = model.hidden;
  const bool down = tensor.role == Role::kDown;
  const bool up = tensor.role == Role::kUp;
  if (form.fused()) {
    return down ? WeightName{layer + std::string(form.down), {experts, hidden, width}, tensor.expert}
                : WeightName{
                      layer + std::string(form.gate), {experts, 2 * width, hidden}, (2 * tensor.expert) + (up ? 1 : 0)};
  }
  const auto name = [&](std::string_view pattern) {
    return layer + std::vformat(pattern, std::make_format_args(tensor.expert));
  };
  return down ? WeightName{name(form.down), {hidden, width}}
              : WeightName{name(up ? form.up : form.gate), {width, hidden}};
}

}  // namespace

std::string_view WeightName::module() const {
  constexpr std::string_view kEnding = ".weight";
  return std::string_view(name).substr(0, name.size() - (name.ends_with(kEnding) ? kEnding.size() : 0));
}

std::vector<WeightName> weight_names(const ModelSpec& model, const Tensor& tensor) {
  const Family& family = find_family(model.family);
  const TensorKind& kind = tensor_kind(tensor.role);
  std::string prefix = kind.scope == Scope::kModel ? "" : std::format("model.layers.{}.", tensor.layer);
  if (kind.scope == Scope::kMlp) {
    prefix += model.has_experts(tensor.layer) ? "mlp.shared_expert." : "mlp.";
  }
  Shape shape{static_cast<std::uint64_t>(tensor.columns)};
  if (kind.rows != Axis::kAbsent) {
    shape.insert(shape.begin(), tensor.rows);
  }

  std::vector<WeightName> all;
  if (kind.scope == Scope::kExpert) {
    for (const ExpertForm& form : family.experts.forms) {
      all.push_back(name_expert(model, tensor, prefix, form));
    }
  } else if (tensor.role == Role::kRouter) {
    for (const std::string_view router : family.experts.routers) {
      all.push_back({prefix + std::string(router), shape});
    }
  } else {
    all.push_back({prefix + std::string(kind.name), shape});
  }
  if (tensor.role == Role::kEmbedding && model.tied_embeddings) {
    all.push_back({std::string(kHeadName), shape});
  }
  return all;
}

}  // namespace moebius
