// The lists that follow a sample, against their definitions.
#include <algorithm>
#include <cstring>

#include "device/distribution.h"

namespace moebius {
namespace {

class OpsList : public DeviceTest {
 protected:
  static constexpr int kNamed = 30;

  struct Case {
    Floats logits;
    TokenMask mask;
    ListedRow row;
  };

  // Each setting on each kind of logits, with and without a mask. The rows are listed in reverse, and one is not.
  static void run(std::initializer_list<Sampling> settings, bool filtered) {
    for (const int vocabulary : {50, on_cpu() ? 20'003 : 151'936}) {
      std::vector<Case> cases;
      for (const Logits kind : {Logits::kPeaked, Logits::kFlat, Logits::kTied, Logits::kFew}) {
        for (Sampling sampling : settings) {
          const auto index = static_cast<int>(cases.size());
          sampling.seed = index;
          sampling.top_logprobs = index % 3 * 2;
          Case& added = cases.emplace_back(make_logits(kind, vocabulary));
          added.row = {sampling, index, kNamed, filtered, /*lists_kept=*/!filtered || index % 5 != 0};
          for (int word = 0; sampling.processed_logprob && index % 3 == 1 && word < mask_words_for(vocabulary);
               ++word) {
            added.mask.push_back(random_bits(index, word));
          }
        }
      }
      run(cases, vocabulary);
    }
  }

 private:
  static void run(std::vector<Case>& cases, int vocabulary) {
    const int count = static_cast<int>(cases.size());
    Dimensions dimensions = small_dimensions();
    dimensions.vocabulary = vocabulary;
    dimensions.vocabulary_shard = round_up(vocabulary + 1, 64);
    dimensions.max_samples = count;
    Rig rig = make_rig(dimensions);

    Floats all_logits;
    std::vector<SampleRow> samples;
    std::vector<std::uint32_t> words{0};
    std::vector<ListedRow> rows;
    std::size_t end = 0;
    for (Case& each : cases) {
      all_logits.insert(all_logits.end(), each.logits.begin(), each.logits.end());
      all_logits.resize(round_up(all_logits.size(), std::size_t{1} * dimensions.vocabulary_shard), 1e4F);
      samples.push_back({.sampling = each.row.sampling,
                         .processors = {static_cast<int>(words.size()), static_cast<int>(each.mask.size())}});
      words.insert(words.end(), each.mask.begin(), each.mask.end());
      each.row.first = end;
      end = each.row.end(vocabulary) + 1;
      rows.insert(rows.begin(), each.row);
    }
    rows.pop_back();

    const HostMemory row_memory = rig.backend().allocate_host(rows.size() * sizeof(ListedRow));
    const HostMemory entry_memory = rig.backend().allocate_host(end * sizeof(TokenLogprob));
    std::memcpy(row_memory.get(), rows.data(), rows.size() * sizeof(ListedRow));
    const std::span entries(reinterpret_cast<TokenLogprob*>(entry_memory.get()), end);
    std::ranges::fill(entries, kUnwritten);
    for (const ListedRow& row : rows) {
      for (int i = 0; i < kNamed; ++i) {
        entries[row.named_tokens() + i].token = named_token(i, vocabulary);
      }
    }

    const auto logits = rig.put(all_logits);
    const auto chosen = rig.poisoned<TokenLogprob>(count);
    rig.ops().sample(logits.on(), {rig.put(samples).on(), rig.put(Indices{count}).on(), count, chosen.on(),
                                   rig.reserve<TopTokens>(count).on(), rig.put(words).on(), rig.put(Indices{0}).on()});
    rig.ops().list_tokens(logits.on(), chosen.on(), {reinterpret_cast<ListedRow*>(row_memory.get()), rows.size()},
                          entries.data());
    const std::vector<TokenLogprob> tokens = chosen.read();
    EXPECT_EQ(entries[0], kUnwritten);
    for (int i = 1; i < count; ++i) {
      SCOPED_TRACE(testing::Message() << "vocabulary " << vocabulary << ", case " << i);
      expect_lists(cases[i], tokens[i].token, entries);
      EXPECT_EQ(entries[cases[i].row.end(vocabulary)], kUnwritten);
    }
  }

  static TokenId named_token(int index, int vocabulary) { return (vocabulary - 1 + (index * index)) % vocabulary; }

  static void expect_lists(Case each, TokenId token, std::span<const TokenLogprob> entries) {
    const int vocabulary = static_cast<int>(each.logits.size());
    std::size_t possible = vocabulary;
    for (TokenId other = 0; !each.mask.empty() && other < vocabulary; ++other) {
      if (!allows(each.mask.data(), other)) {
        each.logits[other] = -1e9F;
        --possible;
      }
    }
    const Distribution expected(each.logits);
    const ListedRow& row = each.row;
    const bool is_greedy = row.sampling.temperature == 0.0F;
    const double temperature = is_greedy ? 1.0 : row.sampling.temperature;

    // Rounding may move the edges of top-p and min-p a little.
    const std::size_t kept = entries[row.summary()].token;
    ASSERT_GE(kept, is_greedy ? 1 : std::min(expected.allowed(row.sampling, -1e-4), possible));
    ASSERT_LE(kept, is_greedy ? 1 : std::min(expected.allowed(row.sampling, 1e-4), possible));
    ASSERT_LT(expected.place_of(token), kept);
    expected.expect_among(kept, temperature, std::array{TokenLogprob{token, entries[row.summary()].logprob}});

    if (row.lists_kept) {
      TokenMask listed(mask_words_for(vocabulary));
      if (kept > kMaxScoredTokens) {
        std::memcpy(listed.data(), static_cast<const void*>(&entries[row.kept_tokens()]), listed.size() * 4);
      } else {
        ASSERT_NO_FATAL_FAILURE(expected.expect_among(kept, temperature, entries.subspan(row.kept_tokens(), kept)));
        for (const TokenLogprob& other : entries.subspan(row.kept_tokens(), kept)) {
          listed[other.token / 32] |= 1U << (other.token % 32);
        }
      }
      for (TokenId other = 0; other < std::ssize(listed) * 32; ++other) {
        ASSERT_EQ(allows(listed.data(), other), other < vocabulary && expected.place_of(other) < static_cast<int>(kept))
            << "token " << other;
      }
    }

    for (int place = 0; place < row.sampling.top_logprobs; ++place) {
      EXPECT_EQ(entries[row.likeliest() + place].token, expected.at_place(place));
    }
    for (int i = 0; i < kNamed; ++i) {
      EXPECT_EQ(entries[row.named_tokens() + i].token, named_token(i, vocabulary));
    }
    expected.expect_among(row.filtered ? kept : possible, row.sampling.processed_logprob ? temperature : 1.0,
                          entries.subspan(row.likeliest(), row.kept_tokens() - row.likeliest()));
  }

  static constexpr TokenLogprob kUnwritten{-7, 7.0F};
};
MOEBIUS_ON_EVERY_BACKEND(OpsList);

TEST_P(OpsList, FilteredLogprobs) {
  run({{.temperature = 0.0F, .processed_logprob = true},
       {.top_p = 0.9F, .processed_logprob = true},
       {.temperature = 0.6F, .top_p = 0.3F, .processed_logprob = true},
       {.temperature = 2.0F, .top_k = 20, .processed_logprob = true},
       {.top_p = 0.5F, .top_k = 9000, .processed_logprob = true},
       {.top_p = 1e-6F, .processed_logprob = true},
       {.temperature = 2.0F, .top_p = 0.8F, .min_p = 0.1F, .processed_logprob = true}},
      /*filtered=*/true);
}

TEST_P(OpsList, KeptTokensBesideRawAndTemperedLogprobs) {
  run({{.temperature = 0.5F, .top_p = 0.7F},
       {.temperature = 0.5F, .top_k = 45, .processed_logprob = true},
       {.temperature = 0.0F, .processed_logprob = true},
       {.temperature = 3.0F, .min_p = 0.2F, .processed_logprob = true}},
      /*filtered=*/false);
}

}  // namespace
}  // namespace moebius
