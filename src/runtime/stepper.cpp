#include "runtime/stepper.h"

#include <algorithm>
#include <utility>

#include "runtime/routed_experts.h"

namespace moebius {

Stepper::Stepper(const RankContext& context, Backend& backend, int slots)
    : context_(context), forward_(context), packer_(context.deployment.capacity, context.rank) {
  const Capacity& capacity = context.deployment.capacity;
  const std::size_t most_rows = std::max(capacity.tp_step_tokens, capacity.ep_step_tokens);
  for (int i = 0; i < slots; ++i) {
    slots_.push_back({.pages = PageWriter(context, backend, PageWriter::kStepWrites),
                      .inputs = HostArray<std::byte>(backend, max_step_input_bytes(capacity)),
                      .results = HostArray<TokenLogprob>(backend, 1 + capacity.logits_rows_per_rank),
                      .top = HostArray<TopTokens>(backend, capacity.logits_rows_per_rank),
                      .routed_experts = HostArray<std::int32_t>(backend, most_rows * capacity.routed_experts_per_row)});
  }
}

void Stepper::prepare(bool graphs) {
  for (Slot& slot : slots_) {
    slot.started = context_.device.make_event();
    slot.done = context_.device.make_event();
  }
  if (!graphs) {
    return;
  }
  // Capturing runs nothing, so it does not matter which layout the weights are in.
  const Capacity& capacity = context_.deployment.capacity;
  for (const Layout layout : {Layout::kTp, Layout::kEp}) {
    GraphSet set{.layout = layout, .sizes = graph_sizes(capacity, layout)};
    for (const int size : set.sizes) {
      set.graphs.push_back(
          context_.device.capture([this, shape = graph_shape(capacity, layout, size)] { forward_.run(shape); }));
    }
    graph_sets_.push_back(std::move(set));
  }
}

void Stepper::launch(const Step& step) {
  const MemoryMap& memory = context_.deployment.memory;
  Device& device = context_.device;
  Slot& slot = slots_[step.slot];
  const auto [graph, shape] = choose_graph(step.shape);
  const std::size_t input_bytes = packer_.pack(*step.plan, shape, slot.inputs.data());

  slot.started->record();
  slot.pages.write(step.plan->pages);
  device.upload_in_pieces(context_.at(memory.plan), slot.inputs.data(), input_bytes);
  if (graph != nullptr) {
    graph->launch();
  } else {
    forward_.run(shape, slot.inputs.data());
  }
  const int samples = step.shape.samples[context_.rank];
  device.download(slot.results.data(), context_.at(memory.expert_counter), (1 + samples) * sizeof(TokenLogprob));
  if (step.wants_top && samples > 0) {
    device.download(slot.top.data(), context_.at(memory.top), samples * sizeof(TopTokens));
  }
  if (const Deployment& deployment = context_.deployment; deployment.capacity.routed_experts_per_row > 0) {
    slot.shape = shape;
    const std::size_t choices = route_offset(deployment.model, shape, context_.rank, deployment.model.layers);
    device.download_in_pieces(slot.routed_experts.data(), context_.at(memory.routed_experts),
                              choices * sizeof(std::int32_t));
  }
  slot.done->record();
}

// The choice depends on the step's shape alone, so all ranks make the same one.
std::pair<Graph*, StepShape> Stepper::choose_graph(const StepShape& shape) const {
  const Capacity& capacity = context_.deployment.capacity;
  for (const GraphSet& set : graph_sets_) {
    if (const auto index = pick_graph(shape, capacity, set.layout, set.sizes)) {
      return {set.graphs[*index].get(), graph_shape(capacity, set.layout, set.sizes[*index])};
    }
  }
  return {nullptr, shape};
}

}  // namespace moebius
