// A file is a sequence of TFRecords, each with one protocol buffer of type tensorboard.Event. The few fields needed
// are written by number, which spares a dependency on protobuf.
#include "formats/tensorboard.h"

#include <fcntl.h>

#include <array>
#include <bit>
#include <chrono>

#include "base/machine.h"
#include "base/text.h"

namespace gloam {
namespace {

enum Wire : uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };
enum EventField : uint8_t { kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7 };
constexpr unsigned kSummaryValue = 1;
constexpr unsigned kValueTag = 1;
constexpr unsigned kSimpleValue = 2;
constexpr unsigned kSessionStatus = 1;
constexpr uint64_t kSessionStart = 1;

template <typename Number>
std::string fixed_width(Number number) {
  const auto bytes = std::bit_cast<std::array<char, sizeof number>>(number);
  return {bytes.begin(), bytes.end()};
}

std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7U) bytes += static_cast<char>(number | 0x80U);
  return bytes + static_cast<char>(number);
}

std::string key(unsigned field, Wire wire) { return varint(field << 3U | wire); }

std::string nested(unsigned field, std::string_view bytes) {
  return concat(key(field, kBytes), varint(bytes.size()), bytes);
}

// CRC-32C, rotated and offset as TFRecord has it.
std::string masked_crc(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ (0x82f63b78U * (crc & 1U));
  }
  return fixed_width(std::rotr(~crc, 15) + 0xa282ead8U);
}

std::chrono::microseconds since_epoch() {
  return std::chrono::duration_cast<std::chrono::microseconds>(std::chrono::system_clock::now().time_since_epoch());
}

// TensorBoard reads a folder's files in the order of their names.
fs::path new_file_in(const fs::path& folder) {
  fs::create_directories(folder);
  return folder / concat("events.out.tfevents.", since_epoch().count(), ".", host_name());
}

}  // namespace

EventFile::EventFile(const fs::path& folder, int64_t first_step) : file_(new_file_in(folder), O_WRONLY | O_CREAT) {
  append(0, nested(kFileVersion, "brain.Event:2"));
  append(first_step, nested(kSessionLog, key(kSessionStatus, kVarint) + varint(kSessionStart)));
}

void EventFile::add(int64_t step, const std::vector<std::pair<std::string, double>>& scalars) const {
  std::string summary;
  for (const auto& [tag, value] : scalars) {
    summary += nested(kSummaryValue, concat(nested(kValueTag, tag), key(kSimpleValue, kFixed32),
                                            fixed_width(static_cast<float>(value))));
  }
  append(step, nested(kSummary, summary));
}

void EventFile::append(int64_t step, std::string_view fields) const {
  const double seconds = std::chrono::duration<double>(since_epoch()).count();
  const std::string event =
      concat(key(kWallTime, kFixed64), fixed_width(seconds), key(kStep, kVarint), varint(step), fields);
  const std::string length = fixed_width<uint64_t>(event.size());
  file_.append(concat(length, masked_crc(length), event, masked_crc(event)));
}

}  // namespace gloam
