#include "backend/cuda/mixers.h"

namespace moebius::cuda {

Branch run_delta_rule(const Linears& /*linears*/, const Bf16* /*inputs*/, const DeltaWeights& /*weights*/,
                      const KvLayer& /*kv*/, const Batch& /*batch*/) {
  throw Error("the CUDA back end has no delta rule");
}

}  // namespace moebius::cuda
