// Fuzzes each parser with damaged input. Run ./dev sanitize to catch reads out of bounds too.
#include <ATen/ops/ones.h>
#include <gtest/gtest.h>
#include <refleet/budget.h>
#include <refleet/strategy.h>
#include <unistd.h>

#include <fstream>
#include <functional>
#include <random>

#include "base/text.h"
#include "cli/graph_file.h"
#include "train/state/state_file.h"
#include "train/state/state_tree.h"
#include "train/strategy/strategy_text.h"

namespace refleet::detail {
namespace {

constexpr int kRounds = 5'000;

std::string damaged(std::string bytes, std::mt19937& random) {
  for (std::uint32_t edits = 1 + (random() % 3); edits > 0 && !bytes.empty(); --edits) {
    const std::size_t at = random() % bytes.size();
    const std::string piece = bytes.substr(random() % bytes.size(), 1 + (random() % 8));
    switch (random() % 6) {
      case 0:
        bytes.erase(at, piece.size());
        break;
      case 1:
        bytes.insert(at, piece);
        break;
      case 2:
        bytes[at] = piece[0];
        break;
      default:
        bytes[at] = static_cast<char>(random() % 2 == 0 ? random() : random() % 4);
    }
  }
  return bytes;
}

/// `read` must accept some damaged copies and reject others, with messages in UTF-8 for Python.
void fuzz(const std::string& whole, const std::function<void(const std::string&)>& read) {
  read(whole);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int refused = 0;
  for (int round = 0; round < kRounds; ++round) {
    try {
      read(damaged(whole, random));
    } catch (const std::invalid_argument& error) {
      ASSERT_TRUE(is_utf8(error.what())) << error.what();
      ++refused;
    }
  }
  EXPECT_GT(refused, kRounds / 4);
  EXPECT_LT(refused, kRounds);
}

class DamagedInput : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove(path_); }

  const std::filesystem::path& file_of(const std::string& bytes) {
    // Truncating a file makes ext4 flush it.
    std::filesystem::remove(path_);
    std::ofstream(path_, std::ios::binary) << bytes;
    return path_;
  }

 private:
  std::filesystem::path path_ = testing::TempDir() + "fuzz-" + std::to_string(getpid());
};

TEST(Text, DamagedUtf16StaysInvalidAndTheRestIsDecoded) {
  using namespace std::string_view_literals;
  // A lone surrogate between two letters, and then half a code unit.
  EXPECT_EQ(plain_text("\xFF\xFEx\0\0\xD8y\0z"sv), "x\xFFy\xFF");
}

TEST(Text, OnlyUnicodeCharactersAreUtf8) {
  EXPECT_EQ(to_utf8(0x1F600), "\U0001F600");
  EXPECT_TRUE(is_utf8("") && is_utf8(to_utf8(0x10FFFF)));
  EXPECT_FALSE(is_utf8(to_utf8(0xD800)));
  for (const char* invalid : {"\xC0\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xE2\x82"}) {
    EXPECT_FALSE(is_utf8(invalid));
  }
}

TEST_F(DamagedInput, Budgets) {
  for (const char* whole : {"1.5 GiB", "33.3%", "2e9\u00A0bytes"}) {
    fuzz(whole, [](const std::string& text) {
      const BudgetRule rule = parse_budget(text);
      EXPECT_TRUE(rule.bytes > 0 || rule.percent > 0) << text;
      EXPECT_EQ(text.find('\0'), std::string::npos);
    });
  }
}

TEST_F(DamagedInput, StrategyFiles) {
  const std::string whole = R"(# refleet strategy, format 1
    amp: true amp_configs < custom_white_list: ['m\x6d', "\u00e9" "é"] decr_ratio: .5f >
    dgc_configs { sparsity: [0.5, 9e-1]; rampup_step: 0x10 }  # a comment
    recompute_configs: { memory_budget: "40%" refined_ops_patterns { main_ops: "a" num: -1 } })";
  fuzz(whole, [&](const std::string& text) {
    DistributedStrategy strategy;
    strategy.load_from_prototxt(file_of(text));
    DistributedStrategy again;
    again.load_from_prototxt(file_of(to_prototxt(strategy)));
    EXPECT_EQ(to_prototxt(again), to_prototxt(strategy));
  });
}

TEST_F(DamagedInput, GraphFiles) {
  const std::string whole = R"({"nodes": [{"cost": 1.5, "size": 100, "inputs": [2]},
    {"cost": 2e1, "size": 20, "inputs": [0, 2], "name": "é"}, {"cost": 0, "size": 1, "inputs": []}]})";
  fuzz(whole, [&](const std::string& text) {
    const cli::GraphFile file = cli::read_graph_file(file_of(text));
    EXPECT_EQ(file.graph.nodes.size(), file.index_in_file.size());
  });
}

/// In a file, checksums stop such damage before it reaches the parsers.
TEST_F(DamagedInput, StateIndices) {
  std::vector<at::Tensor> tensors;
  const c10::Dict<std::string, std::vector<std::int64_t>> dict;
  const RankIndex index{
      .tree = encode_tree(std::tuple(1.5, "text", at::ones({2, 3}), dict), tensors),
      .tensors = {StoredTensor::of(at::ones({2, 3}))}};
  fuzz(index.encode(), [&](const std::string& bytes) {
    const RankIndex found = RankIndex::decode(bytes);
    decode_tree(found.tree, tensors);
    for (const StoredTensor& tensor : found.tensors) {
      EXPECT_GE(tensor.bytes(), 0);
    }
  });
}

}  // namespace
}  // namespace refleet::detail
