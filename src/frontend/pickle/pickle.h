// Reads Python's pickles as data. Where Python would import a name or call it, this only notes that it was asked to.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <string_view>
#include <vector>

namespace moebius {

// Values may be shared, and may hold themselves, so a reader must bound its own walk.
struct PickleValue {
  enum class Kind : std::uint8_t {
    kNone,
    kInteger,  // booleans too
    kText,
    kBytes,
    kList,  // tuples too
    kDict,  // keys and values alternate in `items`
    kName,  // `items` has a module and a name within it, both kText
    kCall,  // `items` has a kName, a kList of arguments, and then any state that the result was given
  };

  Kind kind = Kind::kNone;
  std::int64_t integer = 0;
  std::string_view text;  // of kText and kBytes
  std::vector<const PickleValue*> items;

  // Of a dict, under a text. Null if there is none. It looks at the first few entries only.
  [[nodiscard]] const PickleValue* find(std::string_view key) const;
  // Whether it is a call of that function or class, in any module.
  [[nodiscard]] bool calls(std::string_view name) const {
    return kind == Kind::kCall && items[0]->items[1]->text == name;
  }
};

// Takes time and memory in proportion to the pickle's length.
class Pickle {
 public:
  static constexpr std::size_t kMostValues = std::size_t{1} << 21U;

  // `bytes` must outlive it. Throws an Error unless they are one whole pickle, of protocol 4 or 5, of those kinds.
  explicit Pickle(std::string_view bytes);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  [[nodiscard]] const PickleValue& root() const { return *root_; }

 private:
  std::deque<PickleValue> values_;
  const PickleValue* root_;
};

}  // namespace moebius
