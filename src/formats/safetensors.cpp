#include "formats/safetensors.h"

#include <array>
#include <bit>
#include <cstring>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"

namespace gloam {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian, and are used in place");

constexpr uint64_t kLargestHeader = 100'000'000;  // the format's own limit
constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr const char* kMetadata = "__metadata__";
constexpr const char* kTunedNames = "gloam_tuned_v1";  // with commas between them, since metadata holds only texts

using TypeName = std::pair<std::string_view, at::ScalarType>;
constexpr std::array<TypeName, 12> kTypes = {{{"F32", at::kFloat},
                                              {"BF16", at::kBFloat16},
                                              {"F16", at::kHalf},
                                              {"F8_E4M3", at::kFloat8_e4m3fn},
                                              {"F8_E5M2", at::kFloat8_e5m2},
                                              {"F64", at::kDouble},
                                              {"I64", at::kLong},
                                              {"I32", at::kInt},
                                              {"I16", at::kShort},
                                              {"I8", at::kChar},
                                              {"U8", at::kByte},
                                              {"BOOL", at::kBool}}};

bool is_list_of_sizes(const nlohmann::json& list) {
  return list.is_array() && std::ranges::all_of(list, [](const nlohmann::json& size) {
           return size.is_number_unsigned() && size.get<uint64_t>() < (uint64_t{1} << 62U);
         });
}

// The tensor's description, and its bytes within the file's data.
std::pair<TensorInfo, Range> read_entry(const std::string& name, const nlohmann::json& entry,
                                        const std::string& where) {
  require(entry.is_object() && entry.contains("dtype") && entry["dtype"].is_string() && entry.contains("shape") &&
              is_list_of_sizes(entry["shape"]) && entry.contains("data_offsets") &&
              is_list_of_sizes(entry["data_offsets"]) && entry["data_offsets"].size() == 2,
          where, ": the header's entry for ", name, " is damaged. Download or copy the file again.");
  const auto type_name = entry["dtype"].get<std::string>();
  const auto* type = std::ranges::find(kTypes, type_name, &TypeName::first);
  require(type != kTypes.end(), where, ": ", name, " has type ", type_name, ", which gloam does not read.");

  const TensorInfo info{name, type->second, entry["shape"].get<Shape>()};
  const Range bytes{entry["data_offsets"][0].get<int64_t>(), entry["data_offsets"][1].get<int64_t>()};
  auto needed = static_cast<int64_t>(at::elementSize(info.type));
  bool overflows = false;
  for (const int64_t extent : info.shape) overflows = __builtin_mul_overflow(needed, extent, &needed) || overflows;
  require(!overflows && needed == bytes.size(), where, ": ", name, " has shape ", at::IntArrayRef(info.shape), " but ",
          bytes.size(), " bytes. Download or copy the file again.");
  return {info, bytes};
}

std::set<std::string> tuned_names(const nlohmann::json& header) {
  if (!header.contains(kMetadata) || !header[kMetadata].contains(kTunedNames)) return {};
  const nlohmann::json& listed = header[kMetadata][kTunedNames];
  const std::vector<std::string> names = split(listed.is_string() ? listed.get<std::string>() : "", ',');
  return {names.begin(), names.end()};
}

}  // namespace

Tensor MappedTensor::view() const {
  void* data = const_cast<char*>(bytes_.data());  // ATen has no constant tensors
  const size_t element_bytes = at::elementSize(info_.type);
  const Shape shape = part_ ? Shape{static_cast<int64_t>(bytes_.size() / element_bytes)} : info_.shape;
  Tensor whole;
  if (reinterpret_cast<uintptr_t>(data) % element_bytes == 0) {
    whole = at::from_blob(data, shape, [keep = file_](void*) {}, at::dtype(info_.type));
  } else {  // early writers did not pad the header
    whole = at::empty(shape, info_.type);
    if (!bytes_.empty()) std::memcpy(whole.data_ptr(), data, bytes_.size());
  }
  return part_ ? whole.as_strided(info_.shape, part_->strides, part_->offset).contiguous() : whole;
}

MappedTensor MappedTensor::part(std::string name, Shape shape, Strided elements) const {
  MappedTensor result({std::move(name), info_.type, std::move(shape), info_.tuned}, file_, bytes_);
  result.part_ = std::move(elements);
  return result;
}

MappedTensors read_safetensors(const fs::path& path) {
  const std::string where = path.string();
  const auto file = std::make_shared<const MappedFile>(path);
  const std::string_view content = file->bytes();
  require(!content.starts_with("version https://git-lfs"), where,
          " is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.");
  uint64_t header_bytes = 0;
  if (content.size() >= kLengthBytes) std::memcpy(&header_bytes, content.data(), kLengthBytes);
  require(header_bytes <= content.size() && kLengthBytes + header_bytes <= content.size(), where,
          " is cut short, or is not a safetensors file. Download or copy it again.");
  require(header_bytes <= kLargestHeader, where, ": its header has ", header_bytes,
          " bytes, and the format's limit is ", kLargestHeader, ". Download or copy the file again.");
  const nlohmann::json header = parse_table(content.substr(kLengthBytes, header_bytes), where);
  const std::string_view data = content.substr(kLengthBytes + header_bytes);

  MappedTensors tensors;
  std::vector<std::pair<int64_t, int64_t>> extents;
  const std::set<std::string> tuned = tuned_names(header);
  for (const auto& item : header.items()) {
    if (item.key() == kMetadata) continue;
    auto [info, bytes] = read_entry(item.key(), item.value(), where);
    info.tuned = tuned.contains(info.name);
    require(bytes.end <= std::ssize(data), where, " is cut short: ", item.key(), " ends ", bytes.end - std::ssize(data),
            " bytes past the end of the file. Download or copy it again.");
    tensors.emplace(item.key(), MappedTensor(info, file, data.substr(bytes.begin, bytes.size())));
    extents.emplace_back(bytes.begin, bytes.end);
  }
  std::ranges::sort(extents);
  extents.emplace_back(data.size(), data.size());
  int64_t covered = 0;
  for (const auto& [begin, end] : extents) {
    require(begin == covered, where, ": its tensors overlap or leave a gap at byte ", covered,
            " of the data. Download or copy the file again.");
    covered = end;
  }
  return tensors;
}

std::string safetensors_header(const std::vector<TensorInfo>& tensors) {
  nlohmann::json header{{kMetadata, {{"format", "pt"}}}};
  std::vector<std::string> tuned;
  int64_t offset = 0;
  for (const TensorInfo& tensor : tensors) {
    header[tensor.name] = {{"dtype", std::ranges::find(kTypes, tensor.type, &TypeName::second)->first},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.bytes()}}};
    offset += tensor.bytes();
    if (tensor.tuned) tuned.push_back(tensor.name);
  }
  if (!tuned.empty()) header[kMetadata][kTunedNames] = join(tuned, ",");
  std::string text = std::string(kLengthBytes, '\0') + header.dump();
  text.resize(round_up(std::ssize(text), 64), ' ');  // the data then starts on a cache line
  const uint64_t length = text.size() - kLengthBytes;
  std::memcpy(text.data(), &length, kLengthBytes);
  return text;
}

}  // namespace gloam
