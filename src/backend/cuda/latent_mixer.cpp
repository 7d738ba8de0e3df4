#include "backend/cuda/mixers.h"

namespace moebius::cuda {

Branch run_latent_attention(const Linears& /*linears*/, const Bf16* /*inputs*/, const LatentWeights& /*weights*/,
                            const KvLayer& /*kv*/, const Batch& /*batch*/) {
  throw Error("the CUDA back end has no latent attention");
}

}  // namespace moebius::cuda
