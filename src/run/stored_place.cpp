#include "run/stored_place.h"

#include <cstring>

#include "run/run_folder.h"
#include "weights/saving.h"

namespace gloam {
namespace {

constexpr const char* kStem = "seen";
constexpr int64_t kColumns = 3;
static_assert(sizeof(FilePlace::Seen) == kColumns * sizeof(int64_t));

}  // namespace

Json write_place(const fs::path& checkpoint, const DataPlace& place, World& world) {
  Json files = Json::array();
  std::vector<Outgoing> tensors;
  for (const auto& [fingerprint, file] : place.files) {
    files.push_back(
        {{"fingerprint", fingerprint}, {"tokens", file.tokens}, {"name", file.name}, {"split", file.split}});
    const TensorInfo info{concat(fingerprint), at::kLong, {std::ssize(file.seen), kColumns}};
    tensors.push_back({info, [info, seen = &file.seen, &world](TensorFileWriter& writer) {
                         if (!world.leads() || seen->empty()) return;
                         const Tensor rows = at::empty(info.shape, at::kLong);
                         std::memcpy(rows.data_ptr(), seen->data(), rows.nbytes());
                         writer.write(info.name, Box::whole(info.shape), rows);
                       }});
  }
  write_tensors(checkpoint / "trainer", kStem, tensors, world);
  return {{"tokens", place.tokens}, {"longest", place.longest}, {"order", place.order},
          {"draws", place.draws},   {"credits", place.credits}, {"files", files}};
}

DataPlace read_place(const fs::path& checkpoint) {
  const Json state = recorded_state(checkpoint);
  try {
    const int64_t step = state.at("step");
    const Json saved = state.value("place", Json());
    if (saved.is_null()) return {.step = step, .draws = step * state["identity"].value("--batch-size", 0)};
    DataPlace place{
        step, saved.at("tokens"), saved.at("longest"), {}, saved.at("order"), saved.at("draws"), saved.at("credits")};
    const MappedTensors tensors = read_tensor_files(checkpoint / "trainer", kStem);
    for (const Json& file : saved.at("files")) {
      const std::string_view bytes = tensors.at(concat(file.at("fingerprint"))).bytes();
      std::vector<FilePlace::Seen> seen(bytes.size() / sizeof(FilePlace::Seen));
      std::ranges::copy(bytes.substr(0, std::span(seen).size_bytes()), reinterpret_cast<char*>(seen.data()));
      place.files[file["fingerprint"]] = {std::move(seen), file.at("tokens"), file.at("name"), file.at("split")};
    }
    return place;
  } catch (const std::exception& error) {
    fail(describe_damage(checkpoint, Error(error.what())));
  }
}

}  // namespace gloam
