#include "frontend/pickle/pickle.h"

#include <algorithm>
#include <format>
#include <utility>

#include "base/error.h"

namespace moebius {
namespace {

// As Python's pickletools names them.
enum class Opcode : std::uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kBinBytes = 'B',
  kShortBinBytes = 'C',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kReduce = 'R',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kNewObj = 0x81,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8A,
  kShortBinUnicode = 0x8C,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
};

class PickleMachine {
  using Kind = PickleValue::Kind;

 public:
  PickleMachine(std::string_view bytes, std::deque<PickleValue>& values) : bytes_(bytes), values_(values) {}

  const PickleValue* run() {
    require(bytes_.starts_with("\x80\x04") || bytes_.starts_with("\x80\x05"), "is not of protocol 4 or 5");
    at_ = 2;
    for (auto opcode = next_opcode(); opcode != Opcode::kStop; opcode = next_opcode()) {
      require(stack_.size() + marks_.size() + memo_.size() + links_ <= kMostLinks, "has too many values");
      if (!push_plain(opcode)) {
        combine(opcode);
      }
    }
    require(stack_.size() == 1 && marks_.empty() && at_ == bytes_.size(), "does not end with its one value");
    return stack_.back();
  }

 private:
  static constexpr std::size_t kMostLinks = 4 * Pickle::kMostValues;

  void require(bool holds, std::string_view complaint) const {
    if (!holds) {
      throw Error(std::format("the pickle {} (at byte {})", complaint, at_));
    }
  }

  std::string_view take(std::uint64_t count) {
    require(count <= bytes_.size() - at_, "is cut short");
    return bytes_.substr(std::exchange(at_, at_ + count), count);
  }

  std::uint64_t take_unsigned(std::size_t count) {
    std::uint64_t number = 0;
    for (unsigned shift = 0; const char byte : take(count)) {
      number |= std::uint64_t{static_cast<unsigned char>(byte)} << std::exchange(shift, shift + 8);
    }
    return number;
  }

  std::uint64_t take_signed(std::size_t count) {
    require(count <= sizeof(std::int64_t), "has an integer of over 64 bits");
    const std::uint64_t sign = count == 0 ? 0 : std::uint64_t{1} << ((8 * count) - 1);
    return (take_unsigned(count) ^ sign) - sign;
  }

  Opcode next_opcode() { return static_cast<Opcode>(take_unsigned(1)); }

  PickleValue& push(Kind kind) {
    require(values_.size() < Pickle::kMostValues, "has too many values");
    stack_.push_back(&values_.emplace_back(PickleValue{.kind = kind}));
    return *stack_.back();
  }

  void push_integer(std::uint64_t bits) { push(Kind::kInteger).integer = static_cast<std::int64_t>(bits); }
  void push_run(Kind kind, std::size_t length_bytes) { push(kind).text = take(take_unsigned(length_bytes)); }

  void push_remembered(std::uint64_t index) {
    require(index < memo_.size(), "refers to a value that it has not made");
    stack_.push_back(memo_[index]);
  }

  [[nodiscard]] std::size_t above_mark() const { return stack_.size() - (marks_.empty() ? 0 : marks_.back()); }

  PickleValue& top() {
    require(above_mark() > 0, "lacks an operand");
    return *stack_.back();
  }

  std::vector<const PickleValue*> pop(std::size_t count) {
    require(count <= above_mark(), "lacks an operand");
    std::vector<const PickleValue*> items(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    links_ += count;
    return items;
  }

  std::vector<const PickleValue*> pop_to_mark() {
    require(!marks_.empty(), "lacks a mark");
    std::vector<const PickleValue*> items = pop(above_mark());
    marks_.pop_back();
    return items;
  }

  void push_holder(Kind kind, std::vector<const PickleValue*> items) { push(kind).items = std::move(items); }

  void push_pair(Kind kind, Kind first, Kind second) {
    std::vector<const PickleValue*> items = pop(2);
    require(items[0]->kind == first && items[1]->kind == second, "has an operand of the wrong kind");
    push_holder(kind, std::move(items));
  }

  void extend(Kind kind, const std::vector<const PickleValue*>& items) {
    require(top().kind == kind && (kind != Kind::kDict || items.size() % 2 == 0), "has an operand of the wrong kind");
    top().items.insert(top().items.end(), items.begin(), items.end());
  }

  // Returns whether the opcode is one that takes nothing from the stack.
  bool push_plain(Opcode opcode) {
    switch (opcode) {
      case Opcode::kNone:
        push(Kind::kNone);
        return true;
      case Opcode::kNewTrue:
      case Opcode::kNewFalse:
        push_integer(opcode == Opcode::kNewTrue ? 1 : 0);
        return true;
      case Opcode::kBinInt1:
      case Opcode::kBinInt2:
        push_integer(take_unsigned(opcode == Opcode::kBinInt1 ? 1 : 2));
        return true;
      case Opcode::kBinInt:
      case Opcode::kLong1:
        push_integer(take_signed(opcode == Opcode::kBinInt ? 4 : take_unsigned(1)));
        return true;
      case Opcode::kShortBinUnicode:
      case Opcode::kBinUnicode:
        push_run(Kind::kText, opcode == Opcode::kBinUnicode ? 4 : 1);
        return true;
      case Opcode::kShortBinBytes:
      case Opcode::kBinBytes:
        push_run(Kind::kBytes, opcode == Opcode::kBinBytes ? 4 : 1);
        return true;
      case Opcode::kEmptyTuple:
      case Opcode::kEmptyList:
      case Opcode::kEmptyDict:
        push(opcode == Opcode::kEmptyDict ? Kind::kDict : Kind::kList);
        return true;
      case Opcode::kBinGet:
      case Opcode::kLongBinGet:
        push_remembered(take_unsigned(opcode == Opcode::kBinGet ? 1 : 4));
        return true;
      case Opcode::kMark:
        marks_.push_back(stack_.size());
        return true;
      case Opcode::kFrame:
        take(sizeof(std::uint64_t));
        return true;
      default:
        return false;
    }
  }

  void combine(Opcode opcode) {
    switch (opcode) {
      case Opcode::kMemoize:
        return memo_.push_back(&top());
      case Opcode::kTuple:
        return push_holder(Kind::kList, pop_to_mark());
      case Opcode::kTuple1:
      case Opcode::kTuple2:
      case Opcode::kTuple3:
        return push_holder(Kind::kList, pop(1 + static_cast<int>(opcode) - static_cast<int>(Opcode::kTuple1)));
      case Opcode::kAppend:
      case Opcode::kAppends:
        return extend(Kind::kList, opcode == Opcode::kAppend ? pop(1) : pop_to_mark());
      case Opcode::kSetItem:
      case Opcode::kSetItems:
        return extend(Kind::kDict, opcode == Opcode::kSetItem ? pop(2) : pop_to_mark());
      case Opcode::kStackGlobal:
        return push_pair(Kind::kName, Kind::kText, Kind::kText);
      case Opcode::kReduce:
      case Opcode::kNewObj:
        return push_pair(Kind::kCall, Kind::kName, Kind::kList);
      case Opcode::kBuild:
        return extend(Kind::kCall, pop(1));
      default:
        require(false, std::format("has the opcode {:#04x}, which tensors do not need", static_cast<int>(opcode)));
    }
  }

  std::string_view bytes_;
  std::size_t at_ = 0;
  std::deque<PickleValue>& values_;
  std::vector<PickleValue*> stack_;
  std::vector<std::size_t> marks_;
  std::vector<PickleValue*> memo_;
  std::size_t links_ = 0;  // from values to their items
};

}  // namespace

const PickleValue* PickleValue::find(std::string_view key) const {
  constexpr std::size_t kMostItems = 128;
  for (std::size_t i = 0; kind == Kind::kDict && i < std::min(items.size(), kMostItems); i += 2) {
    if (items[i]->kind == Kind::kText && items[i]->text == key) {
      return items[i + 1];
    }
  }
  return nullptr;
}

Pickle::Pickle(std::string_view bytes) : root_(PickleMachine(bytes, values_).run()) {}

}  // namespace moebius
