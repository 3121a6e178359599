#include "shoal/io/hub/torch/pickle.h"

#include <bit>
#include <map>

#include "shoal/io/hub/torch/bytes.h"

namespace shoal::hub {
namespace {

using Kind = Node::Kind;

// A tensor takes about 35 instructions.
constexpr int64_t kMaxInstructions = 1 << 22;

enum class Opcode : uint8_t {
  Mark = '(',
  EmptyTuple = ')',
  Stop = '.',
  Pop = '0',
  PopMark = '1',
  Bytes4 = 'B',
  Bytes1 = 'C',
  Float = 'G',
  Int4 = 'J',
  Int1 = 'K',
  Int2 = 'M',
  None = 'N',
  PersistentId = 'Q',
  Reduce = 'R',
  OldText4 = 'T',  // These two are Python 2's.
  OldText1 = 'U',
  Text4 = 'X',
  EmptyList = ']',
  Append = 'a',
  Build = 'b',
  Global = 'c',
  Appends = 'e',
  Get1 = 'h',
  Get4 = 'j',
  Put1 = 'q',
  Put4 = 'r',
  SetItem = 's',
  Tuple = 't',
  SetItems = 'u',
  EmptyDict = '}',
  Protocol = 0x80,
  NewObject = 0x81,
  Tuple1 = 0x85,
  Tuple2 = 0x86,
  Tuple3 = 0x87,
  True = 0x88,
  False = 0x89,
  Long1 = 0x8a,
  Long4 = 0x8b,
  Text1 = 0x8c,
  EmptySet = 0x8f,
  AddItems = 0x90,
  FrozenSet = 0x91,
  NewObjectWithKeywords = 0x92,
  StackGlobal = 0x93,
  Memoize = 0x94,
  Frame = 0x95,
  ByteArray = 0x96,
};

// Pickle's stack machine, building nodes where Python would build objects.
class Machine {
 public:
  Machine(std::string_view bytes, const std::string& source, std::deque<Node>& nodes)
      : complaint_(source + " holds a damaged pickle; copy or save it again"),
        source_(source),
        input_(bytes, complaint_),
        nodes_(nodes) {}

  const Node* run() {
    for (int64_t count = 0; count < kMaxInstructions; ++count) {
      const auto opcode = static_cast<Opcode>(input_.number(1));
      if (opcode == Opcode::Stop) return pop();
      require(push_scalar(opcode) || build_container(opcode) || record_call(opcode) || keep_books(opcode),
              source_, " uses the pickle opcode ", static_cast<int>(opcode),
              ", which torch.save does not write; copy or save it again");
    }
    reject(source_, " holds a pickle of over ", kMaxInstructions,
           " instructions; save it with fewer objects besides its tensors");
  }

  size_t bytes_left() const { return input_.size(); }

 private:
  // Each of the next four methods returns whether it handled the opcode.
  bool push_scalar(Opcode opcode) {
    switch (opcode) {
      case Opcode::None:
        push({});
        break;
      case Opcode::True:
        push_integer(1);
        break;
      case Opcode::False:
        push_integer(0);
        break;
      case Opcode::Int1:
        push_integer(input_.number(1));
        break;
      case Opcode::Int2:
        push_integer(input_.number(2));
        break;
      case Opcode::Int4:
        push_signed(4);
        break;
      case Opcode::Long1:
        push_signed(input_.number(1));
        break;
      case Opcode::Long4:
        push_signed(input_.number(4));
        break;
      case Opcode::Float:
        push_real(__builtin_bswap64(input_.number(8)));
        break;
      case Opcode::Text1:
      case Opcode::OldText1:
      case Opcode::Bytes1:
        push_text(input_.take(input_.number(1)));
        break;
      case Opcode::Text4:
      case Opcode::OldText4:
      case Opcode::Bytes4:
        push_text(input_.take(input_.number(4)));
        break;
      case Opcode::ByteArray:
        push_text(input_.take(input_.number(8)));
        break;
      default:
        return false;
    }
    return true;
  }

  bool build_container(Opcode opcode) {
    switch (opcode) {
      case Opcode::EmptyDict:
        push({.kind = Kind::Dict});
        break;
      case Opcode::EmptyTuple:
      case Opcode::EmptyList:
      case Opcode::EmptySet:
        gather(Kind::Sequence, 0);
        break;
      case Opcode::Tuple1:
        gather(Kind::Sequence, 1);
        break;
      case Opcode::Tuple2:
        gather(Kind::Sequence, 2);
        break;
      case Opcode::Tuple3:
        gather(Kind::Sequence, 3);
        break;
      case Opcode::Tuple:
      case Opcode::FrozenSet:
        gather(Kind::Sequence, close_mark());
        break;
      case Opcode::Append:
        extend(1);
        break;
      case Opcode::SetItem:
        extend(2);
        break;
      case Opcode::Appends:
      case Opcode::SetItems:
      case Opcode::AddItems:
        extend(close_mark());
        break;
      default:
        return false;
    }
    return true;
  }

  bool record_call(Opcode opcode) {
    switch (opcode) {
      case Opcode::Global:
        push_text(input_.line());
        push_text(input_.line());
        [[fallthrough]];
      case Opcode::StackGlobal:
        gather(Kind::Name, 2);
        break;
      case Opcode::NewObjectWithKeywords:
        pop();
        [[fallthrough]];
      case Opcode::NewObject:
      case Opcode::Reduce: {
        const std::vector<const Node*> parts = pop(2);
        push({.kind = Kind::Call, .callee = parts[0], .arguments = parts[1]});
        break;
      }
      case Opcode::Build: {
        const Node* attributes = pop();
        top()->attributes = attributes;
        break;
      }
      case Opcode::PersistentId:
        push({.kind = Kind::Reference, .arguments = pop()});
        break;
      default:
        return false;
    }
    return true;
  }

  bool keep_books(Opcode opcode) {
    switch (opcode) {
      case Opcode::Protocol:
        input_.take(1);
        break;
      case Opcode::Frame:
        input_.take(8);
        break;
      case Opcode::Mark:
        marks_.push_back(stack_.size());
        break;
      case Opcode::Pop:
        pop();
        break;
      case Opcode::PopMark:
        pop(close_mark());
        break;
      case Opcode::Put1:
        remember(input_.number(1));
        break;
      case Opcode::Put4:
        remember(input_.number(4));
        break;
      case Opcode::Memoize:
        remember(memo_.size());
        break;
      case Opcode::Get1:
        recall(input_.number(1));
        break;
      case Opcode::Get4:
        recall(input_.number(4));
        break;
      default:
        return false;
    }
    return true;
  }

  void push(Node node) { stack_.push_back(&nodes_.emplace_back(std::move(node))); }
  void push_integer(uint64_t bits) { push({.kind = Kind::Integer, .integer = static_cast<int64_t>(bits)}); }
  void push_real(uint64_t bits) { push({.kind = Kind::Real, .real = std::bit_cast<double>(bits)}); }
  void push_text(std::string_view text) { push({.kind = Kind::Text, .text = text}); }

  void push_signed(uint64_t width) {
    if (width > 8) return push({.kind = Kind::Opaque, .text = input_.take(width)});
    const uint64_t sign = width == 0 ? 0 : uint64_t{1} << (8 * width - 1);
    push_integer((input_.number(width) ^ sign) - sign);
  }

  Node* top() const {
    require(!stack_.empty(), complaint_);
    return stack_.back();
  }

  const Node* pop() { return pop(1).front(); }

  std::vector<const Node*> pop(size_t count) {
    require(count <= stack_.size(), complaint_);
    std::vector<const Node*> popped(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }

  // Pops the last mark, and returns the number of values above it.
  size_t close_mark() {
    require(!marks_.empty() && marks_.back() <= stack_.size(), complaint_);
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  void gather(Kind kind, size_t count) { push({.kind = kind, .items = pop(count)}); }

  void extend(size_t count) {
    const std::vector<const Node*> more = pop(count);
    top()->items.insert(top()->items.end(), more.begin(), more.end());
  }

  void remember(uint64_t key) { memo_[key] = top(); }

  void recall(uint64_t key) {
    require(memo_.contains(key), complaint_);
    stack_.push_back(memo_[key]);
  }

  std::string complaint_;
  const std::string& source_;
  ByteReader input_;
  std::deque<Node>& nodes_;
  std::vector<Node*> stack_;
  std::vector<size_t> marks_;
  std::map<uint64_t, Node*> memo_;
};

}  // namespace

Pickle::Pickle(std::string bytes, const std::string& source) : bytes_(std::move(bytes)) {
  Machine machine(bytes_, source, nodes_);
  root_ = machine.run();
  length_ = static_cast<int64_t>(bytes_.size() - machine.bytes_left());
}

}  // namespace shoal::hub
