// Random sets of tensors, written and read back, whole and damaged.
#include <c10/util/ScopeExit.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

#include "base/error.h"
#include "draws.h"
#include "formats/safetensors.h"

namespace gloam::test {
namespace {

constexpr uint64_t kSeeds = 300;

struct Content {
  explicit Content(Draws& draws) : tensors(draws.between(0, 6)) {
    constexpr std::array kTypes = {at::kFloat, at::kBFloat16, at::kFloat8_e4m3fn, at::kLong, at::kByte};
    constexpr std::array kNames = {"w", "a \"quoted\" [name]", "层.\\"};
    for (TensorInfo& tensor : tensors) {
      tensor = {concat(draws.one_of(kNames), values.size()), draws.one_of(kTypes), Shape(draws.between(0, 3))};
      for (int64_t& extent : tensor.shape) extent = draws.between(0, 5);
      for (char& byte : values.emplace_back(tensor.bytes(), '\0')) byte = static_cast<char>(draws.between(0, 255));
    }
  }

  std::string file() const { return safetensors_header(tensors) + join(values, ""); }

  std::vector<TensorInfo> tensors;  // in no order of type, so that many are not aligned
  std::vector<std::string> values;
};

MappedTensors read(const std::string& content) {
  const fs::path path = concat(testing::TempDir(), "gloam-", getpid(), ".safetensors");
  const auto remover = c10::make_scope_exit([&] { fs::remove(path); });
  std::ofstream(path, std::ios::binary) << content;
  return read_safetensors(path);
}

std::string bytes_of(const Tensor& tensor) {
  return tensor.numel() == 0 ? "" : std::string(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
}

TEST(Safetensors, GivesBackWhatWasWritten) {
  for (uint64_t seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    Draws draws(seed);
    const Content content(draws);
    const MappedTensors found = read(content.file());
    ASSERT_EQ(found.size(), content.tensors.size());
    for (size_t index = 0; index < found.size(); ++index) {
      const Tensor view = found.at(content.tensors[index].name).view();
      ASSERT_EQ(view.scalar_type(), content.tensors[index].type);
      ASSERT_EQ(view.sizes().vec(), content.tensors[index].shape);
      ASSERT_EQ(bytes_of(view), content.values[index]);
    }
  }
}

TEST(Safetensors, RefusesAFileOfAnyOtherLength) {
  for (uint64_t seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    Draws draws(seed);
    const std::string file = Content(draws).file();
    ASSERT_THROW(read(file.substr(0, draws.between(0, std::ssize(file) - 1))), Error);
    ASSERT_THROW(read(file + std::string(draws.between(1, 9), '\0')), Error);
  }
}

// A changed name, say, leaves a valid file.
TEST(Safetensors, RefusesAChangedHeaderOrStillAccountsForEveryByte) {
  constexpr std::string_view kLetters("0123456789-.e,:[]{}\"\\ \0\xff", 24);
  uint64_t refused = 0;
  for (uint64_t seed = 0; seed < 10 * kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    Draws draws(seed);
    const Content content(draws);
    std::string file = content.file();
    const size_t data_bytes = join(content.values, "").size();
    file[draws.between(0, static_cast<int64_t>(file.size() - data_bytes) - 1)] = draws.one_of(kLetters);
    try {
      size_t found_bytes = 0;
      for (const auto& [name, tensor] : read(file)) found_bytes += bytes_of(tensor.view()).size();
      ASSERT_EQ(found_bytes, data_bytes);
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, kSeeds);
}

}  // namespace
}  // namespace gloam::test
