#include "ir/parser.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/_efficientzerotensor.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <stdexcept>
#include <utility>
#include <vector>

#include "base/format.h"
#include "interop/tensor/generators.h"
#include "ir/editing.h"
#include "ir/text_fields.h"
#include "ir/verifier.h"

namespace refleet::detail {
namespace {

constexpr ValueId kMostParsedValues = 1 << 22;

/// Reads words, numbers and fields. Spaces and line ends mean nothing.
class TextReader {
 public:
  explicit TextReader(std::string_view text) : text_(text), rest_(text) {}

  [[noreturn]] void fail(std::string_view expected) const {
    const auto line = std::ranges::count(text_.substr(0, text_.size() - rest_.size()), '\n') + 1;
    throw std::invalid_argument(
        format(R"(line {} of the program: expected {} at "{}")", line, expected,
               rest_.substr(0, std::min<std::size_t>(rest_.find('\n'), 24))));
  }

  bool at_end() {
    while (!rest_.empty() &&
           (rest_[0] == '#' || std::isspace(static_cast<unsigned char>(rest_[0])) != 0)) {
      rest_.remove_prefix(rest_[0] == '#' ? std::min(rest_.find('\n'), rest_.size()) : 1);
    }
    return rest_.empty();
  }

  bool sees(std::string_view token) { return !at_end() && rest_.starts_with(token); }

  bool accept(std::string_view token) {
    const bool found = sees(token);
    rest_.remove_prefix(found ? token.size() : 0);
    return found;
  }

  void expect(std::string_view token) {
    if (!accept(token)) {
      fail(format("\"{}\"", token));
    }
  }

  /// The next name or number, which is not consumed.
  std::string_view word() {
    at_end();
    const auto* end = std::ranges::find_if_not(rest_, [](unsigned char character) {
      return std::isalnum(character) != 0 ||
             std::string_view("_.:+-").find(static_cast<char>(character)) != std::string_view::npos;
    });
    return {rest_.begin(), end};
  }

  bool accept_word(std::string_view wanted) { return word() == wanted && accept(wanted); }

  /// Calls `item` for each item of a list with commas that ends in `close`.
  void list(std::string_view close, c10::function_ref<void()> item) {
    for (bool is_first = true; !accept(close); is_first = false) {
      if (!is_first) {
        expect(",");
      }
      item();
    }
  }

  template <typename T>
  T read() {
    T value{};
    read(value);
    return value;
  }

  template <typename T>
  void read(T& value) {
    if constexpr (std::is_same_v<T, bool>) {
      value = accept("true") || (expect("false"), false);
    } else if constexpr (std::is_arithmetic_v<T>) {
      at_end();
      const auto [end, error] = std::from_chars(rest_.begin(), rest_.end(), value);
      if (error != std::errc()) {
        fail("a number");
      }
      rest_ = {end, rest_.end()};
    } else if constexpr (std::is_same_v<T, std::string>) {
      value = quoted();
    } else if constexpr (std::is_same_v<T, c10::ScalarType>) {
      value = choice(c10::ScalarType::Undefined, short_dtype_name, "a dtype");
    } else if constexpr (std::is_same_v<T, ScalarOp>) {
      value = accept_word(name_of(ScalarOp::kMax)) ? ScalarOp::kMax
                                                   : choice(ScalarOp::kMax, name_of, "a scalar op");
    } else if constexpr (std::is_same_v<T, c10::Device>) {
      value = device();
    } else if constexpr (std::is_same_v<T, c10::DeviceType>) {
      value = device().type();
    } else if constexpr (std::is_same_v<T, c10::DispatchKeySet>) {
      value = {c10::DispatchKeySet::RAW, read<std::uint64_t>()};
    } else if constexpr (std::is_same_v<T, at::Generator>) {
      value = default_generator(device());
    } else if constexpr (requires { value.has_value(); }) {
      value = read<typename T::value_type>();
    } else if constexpr (requires { value.begin(); }) {
      value.clear();
      expect("[");
      list("]", [&] { value.push_back(read<typename T::value_type>()); });
    } else if (sees("{")) {
      fields(value);
    } else {
      fail("fields in braces");
    }
  }

  /// If braces follow, sets the fields that they name.
  template <typename T>
  void fields(T& object) {
    if (!accept("{")) {
      return;
    }
    while (!accept("}")) {
      bool is_known = false;
      for_each_field(object, [&]<typename Field>(const char* name, Field& value) {
        if (is_known || !accept_word(name)) {
          return;
        }
        is_known = true;
        if constexpr (std::is_same_v<Field, bool>) {
          value = !accept("=") || read<bool>();
        } else {
          expect("=");
          read(value);
        }
      });
      if (!is_known) {
        fail("the name of a field");
      }
    }
  }

  TensorMeta type() {
    const auto dtype = read<c10::ScalarType>();
    return contiguous_meta(dtype, read<c10::DimVector>());
  }

  c10::Device device() {
    const std::string name(word());
    try {
      const c10::Device found(name);
      expect(name);
      return found;
    } catch (const c10::Error&) {
      fail("a device");
    }
  }

 private:
  /// The enumerator below `end` whose name comes next.
  template <typename Enum>
  Enum choice(Enum end, const auto& name, std::string_view expected) {
    for (int index = 0; index < static_cast<int>(end); ++index) {
      if (accept_word(name(static_cast<Enum>(index)))) {
        return static_cast<Enum>(index);
      }
    }
    fail(expected);
  }

  std::string quoted() {
    expect("\"");
    std::string text;
    for (; !rest_.starts_with('"'); rest_.remove_prefix(1)) {
      rest_.remove_prefix(rest_.starts_with('\\') ? 1 : 0);
      if (rest_.empty()) {
        fail("the end of a string");
      }
      text += rest_[0];
    }
    rest_.remove_prefix(1);
    return text;
  }

  std::string_view text_;
  std::string_view rest_;
};

bool has_valid_indices(const FusedExpr& expr) {
  const auto below = [](std::size_t end) {
    return [end](int index) { return index >= 0 && std::cmp_less(index, end); };
  };
  for (std::size_t place = 0; place < expr.nodes.size(); ++place) {
    const auto& [op, dtype, operands, index] = expr.nodes[place];
    const std::size_t choices = op <= ScalarOp::kMask       ? expr.loads.size()
                                : op == ScalarOp::kConstant ? expr.constants.size()
                                : op == ScalarOp::kInside   ? expr.ranges.size()
                                                            : 1;
    if (!below(choices)(index) || !std::ranges::all_of(operands, below(place)) ||
        (op >= ScalarOp::kCopy && operands.empty())) {
      return false;
    }
  }
  const auto has_valid_ranges = [&](const FusedExpr::Load& load) {
    return std::ranges::all_of(load.ranges, below(expr.ranges.size()));
  };
  return !expr.results.empty() && std::ranges::all_of(expr.loads, has_valid_ranges) &&
         std::ranges::all_of(expr.ranges, below(expr.sizes.size()), &FusedExpr::Range::axis) &&
         std::ranges::all_of(expr.results, below(expr.nodes.size()), &FusedExpr::Result::node);
}

class ProgramParser : TextReader {
 public:
  using TextReader::TextReader;

  Program run() {
    if (accept_word("program")) {
      fields(program_);
    }
    while (!accept_word("return")) {
      statement();
    }
    while (!at_end()) {
      if (!program_.outputs.empty()) {
        expect(",");
      }
      program_.outputs.push_back(operand().ref);
    }
    program_.set_ops(std::move(ops_));
    return std::move(program_);
  }

 private:
  void statement() {
    if (accept_word("store")) {
      const ValueId stored = known_value();
      expect("in");
      const ValueId target = known_value();
      if (program_.values[target].origin != Value::Origin::kInput) {
        fail("an input to store in");
      }
      for (Input& input : program_.inputs) {
        input.final_value = input.value == target ? stored : input.final_value;
      }
      return;
    }
    std::vector<ValueId> made;
    if (sees("%")) {
      list("=", [&] { made.push_back(declaration()); });
    }
    if (made.size() == 1 && accept_word("input")) {
      expect(std::to_string(program_.inputs.size()));
      program_.values[made[0]].origin = Value::Origin::kInput;
      fields(program_.inputs.emplace_back(made[0], made[0]));
    } else if (made.size() == 1 && accept_word("constant")) {
      constant(program_.values[made[0]]);
    } else {
      ops_.push_back(op(std::move(made)));
    }
  }

  ValueId declaration() {
    expect("%");
    const auto id = read<ValueId>();
    if (id < 0 || id >= kMostParsedValues) {
      fail(format("a value's number below {}", kMostParsedValues));
    }
    expect(":");
    const TensorMeta meta = type();
    program_.values.resize(std::max<std::size_t>(program_.values.size(), id + 1));
    program_.values[id] = {
        .bytes = meta.extent_bytes(), .device = program_.device, .type_name = meta.type_name()};
    fields(program_.values[id]);
    return id;
  }

  ValueId known_value() {
    expect("%");
    const auto id = read<ValueId>();
    if (id < 0 || id >= std::ssize(program_.values) || program_.values[id].type_name.empty()) {
      fail(format("a line that declares %{} before its use", id));
    }
    return id;
  }

  void constant(Value& value) {
    expect("0x");
    const std::string_view digits = value.bytes == 0 ? "" : word();
    std::vector<std::uint8_t> bytes(digits.size() / 2);
    bool is_valid = std::ssize(digits) == 2 * value.bytes;
    for (std::size_t index = 0; index < bytes.size(); ++index) {
      const char* pair = &digits[2 * index];
      is_valid = is_valid && std::from_chars(pair, pair + 2, bytes[index], 16).ptr == pair + 2;
    }
    if (!is_valid) {
      fail(format("{} bytes in hexadecimal", value.bytes));
    }
    accept(digits);
    value.origin = Value::Origin::kConstant;
    value.constant = at::tensor(bytes, at::kByte).to(value.device).storage();
  }

  Operand operand() {
    Operand found{.device = program_.device};
    if (accept_word("like")) {
      found.ref.meta = type();
    } else {
      found.ref.value = known_value();
      const Value& value = program_.values[found.ref.value];
      found.ref.meta = accept_word("as") ? type() : parse_type(value.type_name);
      found.device = value.device;
    }
    fields(found);
    if (found.ref.meta.sizes.size() != found.ref.meta.strides.size()) {
      fail("one stride for each size");
    }
    return found;
  }

  Op op(std::vector<ValueId> made) {
    Op found{.made = std::move(made)};
    if (accept("accumulate_grad(input")) {
      found.kind = AccumulateGrad{read<int>()};
      expect(",");
      found.operands.push_back(operand());
      expect(")");
    } else {
      call(found);
    }
    while (accept("overwrites(")) {
      Write& write = found.writes.emplace_back(known_value());
      expect("->");
      write.after = known_value();
      expect(")");
    }
    if (accept("results(")) {
      list(")", [&] { found.results.push_back(operand().ref); });
    } else {
      for (const ValueId value : found.made) {
        found.results.emplace_back(value, parse_type(program_.values[value].type_name));
      }
    }
    fields(found);
    return found;
  }

  void call(Op& op) {
    const std::string_view name = word();
    const std::optional<c10::OperatorHandle> handle = find_operator(name);
    if (!handle) {
      fail("the name of an op");
    }
    expect(name);
    op.kind = Call(*handle);
    std::vector<c10::IValue>& arguments = op.call().arguments;
    const std::vector<c10::Argument>& formal = handle->schema().arguments();
    expect("(");
    list(")", [&] {
      if (arguments.size() == formal.size()) {
        fail(format("at most {} arguments", formal.size()));
      }
      arguments.push_back(argument(op, formal[arguments.size()].type(), kNone));
    });
    for (const c10::Argument& missing : std::span(formal).subspan(arguments.size())) {
      if (!missing.default_value()) {
        fail(format("the argument {} of {}", missing.name(), name));
      }
      arguments.push_back(*missing.default_value());
    }
  }

  /// The schema's type tells a number from a tensor that wraps one, and gives a list its elements'
  /// type.
  c10::IValue argument(Op& op, const c10::TypePtr& type, int element) {
    if (const auto* optional = type->castRaw<c10::OptionalType>()) {
      return accept_word("None") ? c10::IValue()
                                 : argument(op, optional->getElementType(), element);
    }
    if (const auto* listed = type->castRaw<c10::ListType>()) {
      c10::impl::GenericList items(listed->getElementType());
      expect("[");
      list("]", [&] {
        items.push_back(argument(op, listed->getElementType(), static_cast<int>(items.size())));
      });
      return items;
    }
    switch (type->kind()) {
      case c10::TypeKind::TensorType:
        return tensor_argument(op, element);
      case c10::TypeKind::StringType:
        return read<std::string>();
      case c10::TypeKind::DeviceObjType:
        return device();
      case c10::TypeKind::GeneratorType:
        expect("generator");
        return read<at::Generator>();
      case c10::TypeKind::CapsuleType:
        return kernel(op);
      case c10::TypeKind::FloatType:
        return read<double>();
      default:
        return scalar();
    }
  }

  c10::IValue tensor_argument(Op& op, int element) {
    if (sees("%") || word() == "like") {
      Operand& added = op.operands.emplace_back(operand());
      added.argument = static_cast<int>(op.call().arguments.size());
      added.element = element;
      return {};
    }
    if (accept_word("None")) {
      return at::Tensor();
    }
    if (accept_word("zeros")) {
      const Operand like = operand();
      return at::_efficientzerotensor(like.ref.meta.sizes,
                                      at::device(like.device).dtype(like.ref.meta.dtype));
    }
    const at::Tensor number = c10::scalar_to_tensor(scalar());
    number.unsafeGetTensorImpl()->set_wrapped_number(true);
    return number;
  }

  c10::Scalar scalar() {
    const std::string_view text = word();
    if (accept_word("True") || accept_word("False")) {
      return text == "True";
    }
    if (text.find_first_not_of("-0123456789") == std::string_view::npos) {
      return read<std::int64_t>();
    }
    const auto real = read<double>();
    if (!text.ends_with('j')) {
      return real;
    }
    accept("+");
    const c10::complex<double> number(real, read<double>());
    expect("j");
    return number;
  }

  /// What stands in angle brackets only sums the fields up.
  c10::IValue kernel(const Op& op) {
    expect("<");
    while (!word().empty()) {
      accept(word());
    }
    expect(">");
    const c10::Device on = op.made.empty() ? program_.device : program_.values[op.made[0]].device;
    const auto expr = read<FusedExpr>();
    if (!supports(on, Feature::kFusion) || !has_valid_indices(expr)) {
      fail("a device that fuses, and an expression whose indices are in range");
    }
    return c10::IValue::make_capsule(backend_for(on).kernel_for(expr, on));
  }

  Program program_;
  std::vector<Op> ops_;
};

}  // namespace

Program parse_program(std::string_view text) {
  Program program = ProgramParser(text).run();
  verify(program);
  return program;
}

TensorMeta parse_type(std::string_view text) {
  return TextReader(text).type();
}

}  // namespace refleet::detail
