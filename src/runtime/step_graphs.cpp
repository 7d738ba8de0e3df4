#include "runtime/step_graphs.h"

#include <algorithm>
#include <functional>

#include "layout/dealing.h"
#include "layout/spans.h"

namespace moebius {

// Padding would cross the links. Ranks that share a card run in turn, so they keep the host waiting unless a layer is
// very light, and so does a rank that has all of the model.
bool spans_pay(const Backend& backend, const Deployment& deployment) {
  constexpr std::size_t kLightLayerBytes = std::size_t{16} << 20U;  // on each rank
  const MemoryMap& memory = deployment.memory;
  return !backend.has_links() && ((backend.ranks() > 1 && backend.has_card_for_each_rank()) ||
                                  memory.kv - memory.weights <= kLightLayerBytes * deployment.model.layers);
}

// Capturing runs nothing, so it does not matter which layout the weights are in.
StepGraphs::StepGraphs(const RankContext& context, const Forward& forward, bool with_spans, bool deals)
    : capacity_(context.deployment.capacity), deals_(deals) {
  for (const Layout layout : kLayouts) {
    OfLayout& own = layouts_.emplace_back(OfLayout{.layout = layout, .sizes = graph_sizes(capacity_, layout)});
    for (const int size : own.sizes) {
      own.steps.push_back(
          context.device.capture([&forward, shape = whole_shape(layout, size)] { forward.run(shape); }));
    }
    own.draft_sizes = graph_sizes(capacity_, layout, true);
    for (const int size : own.draft_sizes) {
      const StepShape shape = graph_shape(capacity_, layout, size, true);
      own.draft_steps.push_back(context.device.capture([&forward, shape] { forward.run(shape); }));
      own.commits.push_back(forward.commits_drafts()
                                ? context.device.capture([&forward, shape] { forward.commit_drafts(shape); })
                                : nullptr);
    }
    if (with_spans) {
      own.batches = span_batches(capacity_, layout);
    }
    for (const BatchShape& batch : own.batches) {
      StepShape shape{.tp_layers = tp_layers_of(layout, capacity_.layers)};
      pad_for_spans(shape, capacity_, layout, batch);
      Graphs& spans = own.spans.emplace_back();
      for (int first = 0; first < capacity_.layers; first += kSpanLayers) {
        spans.push_back(
            context.device.capture([&forward, shape, layout, first] { forward.run_span(shape, layout, first); }));
      }
    }
  }
}

StepGraphs::Choice StepGraphs::choose(const StepShape& shape) const {
  if (shape.has_drafts) {
    return choose_with_drafts(shape);
  }
  for (const OfLayout& own : layouts_) {
    if (const auto index = pick_graph(shape, capacity_, own.layout, own.sizes)) {
      const StepShape padded = whole_shape(own.layout, own.sizes[*index]);
      if (!deals_ || std::ranges::equal(shape.samples, padded.samples, std::less_equal())) {
        return {.shape = padded, .whole = own.steps[*index].get()};
      }
    }
  }
  return choose_spans(shape).value_or(Choice{.shape = shape});
}

StepShape StepGraphs::whole_shape(Layout layout, int size) const {
  StepShape shape = graph_shape(capacity_, layout, size);
  if (deals_ && layout == Layout::kTp) {
    shape.samples = dealt_samples(size, capacity_.ranks);
  }
  return shape;
}

// No span has drafts.
StepGraphs::Choice StepGraphs::choose_with_drafts(const StepShape& shape) const {
  for (const OfLayout& own : layouts_) {
    if (const auto index = pick_graph(shape, capacity_, own.layout, own.draft_sizes)) {
      return {.shape = graph_shape(capacity_, own.layout, own.draft_sizes[*index], true),
              .whole = own.draft_steps[*index].get(),
              .commit = own.commits[*index].get()};
    }
  }
  return {.shape = shape};
}

std::optional<StepGraphs::Choice> StepGraphs::choose_spans(const StepShape& shape) const {
  // Where a layer's routes are recorded depends on the batches of all layers before it.
  if (capacity_.routed_experts_per_row > 0 && shape.tp_layers > 0 && shape.tp_layers < capacity_.layers) {
    return std::nullopt;
  }
  Choice choice{.shape = shape};
  for (const OfLayout& own : layouts_) {
    if (shape.tp_layers == tp_layers_of(other(own.layout), capacity_.layers)) {
      continue;
    }
    const std::optional<int> index = pick_span_batch(shape, own.layout, own.batches);
    if (!index) {
      return std::nullopt;
    }
    pad_for_spans(choice.shape, capacity_, own.layout, own.batches[*index]);
    (own.layout == Layout::kTp ? choice.spans.tp : choice.spans.ep) = own.spans[*index];
  }
  return choice;
}

}  // namespace moebius
