#include "weights/sources.h"

#include "base/machine.h"
#include "base/random.h"
#include "formats/checkpoint.h"

namespace gloam {
namespace {

// `request` says which of the repository's files are wanted.
fs::path find_folder(const std::string& name, Json request, TextWorker& worker, World& world) {
  const auto fetch = [&](const Json& revision) {
    request.update({{"op", "resolve"}, {"id", name}});
    if (!revision.is_null()) request["revision"] = revision;
    return fs::path(worker.request(request).at("folder").get<std::string>());
  };
  fs::path folder = name;
  const Json revision = world.from_leader([&]() -> Json {
    if (fs::is_directory(folder)) return nullptr;
    const auto option = concat("--", request.at("kind").get<std::string>(), " ", name);
    require(!fs::exists(folder), option, " is a file, but must be a folder or a hub id.");
    require(!name.starts_with('/') && !name.starts_with('.') && std::ranges::count(name, '/') <= 1, option,
            ": there is no such folder.");
    folder = fetch(nullptr);
    return folder.filename().string();  // the hub's cache names a snapshot for its commit
  });
  if (revision.is_null()) return folder;

  if (world.leads_machine() && !world.leads()) folder = fetch(revision);
  world.meet();
  return world.all().all_gather(folder.string()).at(world.machine_leader());
}

// First the index, which says what the shards hold, and then those that are needed.
void fetch_first_layers(Folders& folders, int64_t layers, TextWorker& worker, World& world) {
  Json request{{"kind", "model"}, {"weights", true}, {"shards", Json::array()}};
  folders.model = find_folder(folders.model_name, request, worker, world);
  if (layers < text_config(read_model_config(folders.model)).size("num_hidden_layers")) folders.fetched_layers = layers;
  request["revision"] = folders.model.filename().string();
  request["shards"] = list_shards(folders.model, "model", in_first_layers(folders.fetched_layers));
  find_folder(folders.model_name, request, worker, world);
}

// transformers loads a tokenizer from one folder. So a mixture of two gets one in the cache, named for its content.
fs::path text_folder(const Folders& folders) {
  if (!folders.adapter || text_files(*folders.adapter).empty()) return folders.model;
  const TextFiles text = read_text_files(folders);
  if (text.fingerprint() == TextFiles(folders.model).fingerprint()) return folders.model;
  Json config = read_model_config(folders.model).values();
  text.describe_in(config);
  const fs::path folder =
      cache_folder("adapter-tokenizers") / concat(std::hex, derive(text.fingerprint(), to_line(config)));
  if (fs::exists(folder / "config.json") && TextFiles(folder).fingerprint() == text.fingerprint()) return folder;
  fs::create_directories(folder);
  write_json(folder / "config.json", config);
  text.write(folder);
  return folder;
}

}  // namespace

TextFiles read_text_files(const Folders& folders) {
  TextFiles text(folders.model);
  if (!folders.adapter) return text;
  TextFiles own(*folders.adapter);
  if (own.empty()) return text;
  text.overlay(std::move(own));
  const std::optional<int64_t> end = text.tokenizers_end();
  // Other trainers save a tokenizer with a new end token, and no config that names it.
  if (end) text.add_end_tokens({*end}, text_config(read_model_config(folders.model)));
  return text;
}

Folders find_folders(const Sources& sources, bool with_weights, TextWorker& worker, World& world,
                     std::optional<int64_t> first_layers) {
  Folders folders{{}, std::nullopt, sources.model};
  const bool local = world.from_leader([&] { return fs::is_directory(sources.model); });
  if (with_weights && first_layers && !local) {
    fetch_first_layers(folders, *first_layers, worker, world);
  } else {
    folders.model = find_folder(sources.model, {{"kind", "model"}, {"weights", with_weights}}, worker, world);
  }
  if (fs::is_directory(sources.model)) folders.model_name = fs::canonical(sources.model);
  if (sources.adapter) folders.adapter = find_adapter(*sources.adapter, /*with_weights=*/true, worker, world);
  world.machine_leaders_first([&] { folders.text = text_folder(folders); });
  return folders;
}

std::pair<Config, fs::path> find_config(const std::string& name, TextWorker& worker, World& world) {
  if (fs::is_regular_file(name)) return {Config::read(name), fs::absolute(name).parent_path()};
  const fs::path folder = find_folders({name, std::nullopt}, /*with_weights=*/false, worker, world).model;
  return {read_model_config(folder), folder};
}

fs::path find_adapter(const std::string& name, bool with_weights, TextWorker& worker, World& world) {
  return find_folder(name, {{"kind", "adapter"}, {"weights", with_weights}}, worker, world);
}

}  // namespace gloam
