// Whatever a request's pickle holds, reading it ends with a bucket that stays within its storages, or with an ApiError.
#include "frontend/pickle/pickle.h"

#include <gmock/gmock.h>

#include <format>
#include <random>

#include "frontend/json/api_error.h"
#include "frontend/pickle/shared_buckets.h"

namespace moebius {
namespace {

using namespace std::string_literals;

// These spell values as Python's pickler does.
std::string little_endian(std::uint64_t number, int bytes) {
  std::string out;
  for (int i = 0; i < bytes; ++i) {
    out += static_cast<char>(number >> (8 * i));
  }
  return out;
}
std::string integer(std::int64_t number) { return "\x8a\x08" + little_endian(number, 8); }
std::string text(const std::string& letters) { return "\x8c" + little_endian(letters.size(), 1) + letters + "\x94"; }
std::string bytes(const std::string& raw) { return "B" + little_endian(raw.size(), 4) + raw; }
std::string tuple(const std::string& items) { return "(" + items + "t\x94"; }
std::string list(const std::string& items) { return "]\x94(" + items + "e"; }
std::string dict(const std::string& items) { return "}\x94(" + items + "u"; }
std::string global(const std::string& module, const std::string& name) { return text(module) + text(name) + "\x93"; }
std::string object(const std::string& name, const std::string& fields) {
  return global("sglang", name) + ")\x81" + dict(fields) + "b";
}
std::string whole(const std::string& value) { return "\x80\x04\x95" + little_endian(0, 8) + value + "."; }

struct Shared {
  std::int64_t rows = 4;
  std::int64_t row_stride = 8;
  std::int64_t element_offset = 0;
  std::string handle = "\x02" + ("c" + std::string(64, 'h'));
  std::string counter_file = "/torch_1_2_3";
  std::int64_t counter = 7;

  [[nodiscard]] std::string arguments() const {
    return tuple(global("torch", "Tensor") + global("torch", "Size") + tuple(tuple(integer(rows) + "K\x08")) + "R" +
                 tuple(integer(row_stride) + "K\x01") + integer(element_offset) +
                 global("torch.storage", "TypedStorage") + global("torch", "bfloat16") + "K\0"s + bytes(handle) +
                 "M\x80\0"s + "J\0\2\0\0"s + "\x89" + bytes(counter_file) + integer(counter) +
                 bytes(std::string(64, 'e')) + "\x88");
  }
  [[nodiscard]] std::string call() const {
    return global("torch.multiprocessing.reductions", "rebuild_cuda_tensor") + arguments() + "R";
  }
  [[nodiscard]] std::string named() const { return whole(list(text("weight") + call() + "\x86")); }
};

std::string flattened(std::int64_t start) {
  return whole(dict(text("flattened_tensor") + Shared().call() + text("metadata") +
                    list(object("FlattenedTensorMetadata",
                                text("name") + text("weight") + text("shape") + tuple("K\x04") + text("dtype") +
                                    global("torch", "float32") + text("start_idx") + integer(start)))));
}

std::string nested() {
  const std::string values = list(bytes(whole(Shared().call())));
  return whole(list(tuple(text("weight") + object("LocalSerializedTensor", text("values") + values))));
}

std::string in_base64(const std::string& raw) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string out;
  for (std::size_t bit = 0; bit < 8 * raw.size(); bit += 6) {
    const unsigned pair =
        (static_cast<unsigned char>(raw[bit / 8]) << 8U) | static_cast<unsigned char>(raw[(bit / 8) + 1]);
    out += kDigits[pair >> (10 - (bit % 8)) & 63U];
  }
  return out;
}

std::shared_ptr<const DeviceBucket> from_sglang(const std::string& first,
                                                const std::string& second = Shared().named()) {
  const std::string others = second.empty() ? "" : std::format(R"(, "{}")", in_base64(second));
  return read_sglang_shared_bucket(RequestFields(*parse_object(std::format(
                                       R"({{"serialized_named_tensors": ["{}"{}]}})", in_base64(first), others))),
                                   2);
}

std::shared_ptr<const DeviceBucket> from_vllm(const std::string& pickle) {
  return read_vllm_shared_bucket(RequestFields(*parse_object(std::format(
      R"({{"names": ["weight"], "dtype_names": ["float32"], "shapes": [[4]], "tensor_sizes": [16],
           "ipc_handles_pickled": "{}"}})",
      in_base64(pickle)))));
}

auto refuses_with(const char* words) { return testing::ThrowsMessage<ApiError>(testing::HasSubstr(words)); }

TEST(Pickle, ReadsNumbersAndSharedValuesAndOnlyNotesCalls) {
  const std::string pickled = whole(list("\x8a\x01\xfe"s + "J\xff\xff\xff\xff" + "M\xff\xff" + "\x8a\0"s + "h\0"s +
                                         global("builtins", "print") + tuple(text("words")) + "R"));
  const Pickle pickle(pickled);
  const auto& items = pickle.root().items;
  ASSERT_EQ(items.size(), 6);
  EXPECT_THAT((std::array{items[0]->integer, items[1]->integer, items[2]->integer, items[3]->integer}),
              testing::ElementsAre(-2, -1, 65535, 0));
  EXPECT_EQ(items[4], &pickle.root());
  EXPECT_TRUE(items[5]->calls("print"));
}

TEST(Pickle, EveryTrainersFormGivesItsTensors) {
  const std::string by_card = dict(text("uuid-0") + Shared().arguments() + text("uuid-1") + Shared().arguments());
  for (const auto& bucket : {from_sglang(Shared().named()), from_sglang(nested()), from_vllm(whole(list(by_card)))}) {
    EXPECT_THAT(bucket->tensors, testing::ElementsAre(TensorSource::Entry{"weight", "BF16", {4, 8}, 0, 64}));
  }
  for (const auto& bucket : {from_sglang(flattened(24), ""), from_vllm(whole(by_card))}) {
    EXPECT_THAT(bucket->tensors, testing::ElementsAre(TensorSource::Entry{"weight", "F32", {4}, 0, 16}));
  }
}

TEST(Pickle, EachRefusalNamesItsCause) {
  const std::vector<std::pair<std::string, const char*>> cases = {
      {Shared{.rows = 9}.named(), "passes the end of its storage"},
      {Shared{.element_offset = 33}.named(), "passes the end of its storage"},
      {Shared{.element_offset = -1}.named(), "out of range"},
      {Shared{.row_stride = 16}.named(), "not contiguous"},
      {Shared{.rows = 2}.named(), "the ranks are given different tensors"},
      {Shared{.handle = "\x02" + std::string(40, 'e')}.named(), "expandable_segments"},
      {Shared{.counter_file = "/torch_1/../other"}.named(), "none of torch's"},
      {Shared{.counter = 10'000}.named(), "none of torch's"},
      {flattened(25), "passes the end of the memory"},
      {whole(list(text("weight") + global("torch._utils", "_rebuild_tensor_v2") + ")R\x86")), "not shared by CUDA IPC"},
      {"\x80\x02N.", "protocol 4 or 5"},
      {whole("cbuiltins\nprint\n"), "opcode 0x63"},
      {whole("N" + std::string(100'000, '\x85')), "a tensor's name is missing"},
      {whole(std::string(Pickle::kMostValues + 1, 'N')), "too many values"}};
  for (const auto& [pickle, cause] : cases) {
    EXPECT_THAT([&pickle = pickle] { from_sglang(pickle); }, refuses_with(cause));
  }
}

TEST(Pickle, SurvivesSeededDamage) {
  const std::string by_card = dict(text("uuid") + Shared().arguments());
  const std::array seeds{Shared().named(), flattened(8), nested(), whole(list(by_card)), whole(by_card)};
  std::mt19937 random(1);
  int accepted = 0;
  constexpr int kRounds = 5'000;
  for (int round = 0; round < kRounds; ++round) {
    const std::size_t seed = round % seeds.size();
    std::string pickle = seeds.at(seed);
    for (auto edits = 1 + (random() % 3); edits > 0; --edits) {
      const std::size_t at = random() % pickle.size();
      const std::string& other = seeds.at(random() % seeds.size());
      const std::array<std::string, 4> inserts{"", little_endian(random(), 1), "h" + little_endian(random() % 24, 1),
                                               other.substr(random() % other.size(), random() % 16)};
      pickle.replace(at, random() % 3, inserts.at(random() % inserts.size()));
    }
    try {
      const auto bucket = seed < 3 ? from_sglang(pickle, "") : from_vllm(pickle);
      ++accepted;
      for (const TensorSource::Entry& entry : bucket->tensors) {
        ASSERT_LE(entry.bytes, 65535) << round;  // the most that its storage's two bytes can say
      }
    } catch (const ApiError& error) {
      ASSERT_EQ(error.status(), HttpStatus::kBadRequest) << round;
    }
  }
  EXPECT_THAT(accepted, testing::AllOf(testing::Gt(kRounds / 100), testing::Lt(kRounds / 2)));
}

}  // namespace
}  // namespace moebius
