#include "bench/roofline.h"

#include <algorithm>

#include "layout/sharding.h"

namespace moebius {

double roofline_seconds(const ModelSpec& model, int ranks, Layout layout, const StepWork& work,
                        const Ceilings& ceilings) {
  const auto least = [&](double elements_read, double products) {
    return std::max(elements_read * sizeof(Bf16) / ceilings.read_bytes_per_second,
                    2.0 * products / ceilings.flops_per_second);
  };
  const bool tp = layout == Layout::kTp;
  const double busy_ranks = tp ? ranks : std::min(ranks, work.requests);
  const double whole_copies = tp ? 1.0 : busy_ranks;  // of what EP does not divide
  const double kv_copies = tp ? shard_model(model, ranks).kv_replicas : 1.0;

  const double hidden = model.hidden;
  const double tokens = 1.0 * work.requests * work.new_tokens;
  const double queries = 1.0 * model.query_heads * model.head_size;
  const double keys_and_values = 2.0 * model.kv_heads * model.head_size;
  const double expert = 3.0 * model.expert_width * hidden;

  const double projections = least(whole_copies * (queries + (kv_copies * keys_and_values)) * hidden,
                                   tokens * (queries + keys_and_values) * hidden);
  const double attention = least(kv_copies * keys_and_values * work.requests * (work.cached_tokens + work.new_tokens),
                                 2.0 * queries * tokens * (work.cached_tokens + (work.new_tokens / 2.0)));
  const double output = least(whole_copies * queries * hidden, tokens * queries * hidden);
  const double router = least(busy_ranks * model.experts * hidden, tokens * model.experts * hidden);
  const int expert_layers = model.expert_layers({0, model.layers});
  const double experts =
      least(model.layers * work.experts_used * expert, expert_layers * tokens * model.experts_per_token * expert);
  const auto mlp = [&](int width) { return least(whole_copies * 3.0 * width * hidden, tokens * 3.0 * width * hidden); };
  const double head = least(model.vocabulary * hidden, hidden * model.vocabulary * work.requests);
  return (model.layers * (projections + attention + output)) + experts +
         (expert_layers * (router + mlp(model.shared_width))) +
         ((model.layers - expert_layers) * mlp(model.dense_width)) + head;
}

}  // namespace moebius
