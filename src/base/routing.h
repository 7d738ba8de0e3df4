// How a router's logits become a token's experts and their weights.
#pragma once

namespace moebius {

// An expert's score is the softmax of the logits, or the sigmoid of its own. Experts are ranked by score plus the
// router's choice bias, if it has one, and weighted by score alone.
struct Routing {
  bool renormalize = true;  // the chosen experts' weights sum to 1, before `scale`
  bool sigmoid = false;
  // Experts lie in equal, consecutive groups, and only those in the best groups can be chosen. A group ranks as the
  // sum of its best two experts with a sigmoid, and otherwise as its best.
  int groups = 1;
  int chosen_groups = 1;
  float scale = 1.0F;

  bool operator==(const Routing&) const = default;
};

inline constexpr int kMaxExpertGroups = 32;

}  // namespace moebius
