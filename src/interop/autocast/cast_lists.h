// The ops that a user wants in half precision, and those wanted in float32.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

namespace c10 {
class OperatorHandle;
}

namespace refleet::detail {

enum class Precision : std::uint8_t { kHalf, kFloat };

class CastLists {
 public:
  /// Takes Paddle's names and ATen's. Where they clash ("mul") Paddle's meaning wins, and a name
  /// with its namespace ("aten::mul") is that op alone. Throws std::invalid_argument.
  CastLists(const std::vector<std::string>& in_half, const std::vector<std::string>& in_float);

  /// Empty if the op is not listed, or if this overload writes or returns one of its arguments.
  [[nodiscard]] std::optional<Precision> precision_of(const c10::OperatorHandle& op) const;
  /// Equal for lists that cast alike.
  [[nodiscard]] const std::string& description() const { return description_; }

 private:
  std::unordered_map<std::string, Precision> ops_;
  std::string description_;
};

}  // namespace refleet::detail
