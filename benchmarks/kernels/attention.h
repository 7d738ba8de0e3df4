// Benchmarks of attention between its two projections.
#pragma once

namespace moebius::cuda {

// Qwen3-30B's, at many sizes.
void time_plain_attention();
// That of each family with partial RoPE, wide heads, gates, sinks or windows.
void time_varied_attention();

}  // namespace moebius::cuda
