#include <iomanip>

#include "base/table.h"
#include "cli/commands.h"
#include "cli/settings.h"
#include "weights/inspection.h"
#include "weights/sources.h"

namespace gloam::cli {
namespace {

struct Report {
  Json data;
  std::string text;
};

// "0-2, 6, 10"
std::string spans_of(const std::vector<int64_t>& numbers) {
  std::vector<std::string> spans;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    spans.push_back(first == last ? concat(numbers[first]) : concat(numbers[first], "-", numbers[last]));
  }
  return list_some(spans);
}

void add_architecture(Report& report, const Model& model) {
  const Config& config = model.config();
  const std::string model_type = model.file_config().text("model_type");
  report.data.update({{"model_type", model_type},
                      {"layers", model.layers()},
                      {"hidden_size", config.size("hidden_size")},
                      {"vocab_size", config.size("vocab_size")},
                      {"index_pattern", model.index_pattern().empty() ? Json() : Json(model.index_pattern())}});
  report.text += concat(model_type, ": ", counted(model.layers(), "layer"), " of width ", config.size("hidden_size"),
                        ", and a vocabulary of ", grouped_digits(config.size("vocab_size")), "\n");
  std::map<std::string, std::vector<int64_t>> layers_by_kind;
  for (int64_t layer = 0; layer < model.layers(); ++layer) {
    layers_by_kind[concat(model.layer(layer).mixer().kind(), ", ", model.layer(layer).mlp().kind())].push_back(layer);
  }
  std::vector<TableRow> rows;
  for (const auto& [kind, layers] : layers_by_kind) {
    rows.push_back({kind, concat(layers.size() == 1 ? "layer " : "layers ", spans_of(layers))});
    report.data["layer_kinds"][kind] = layers;
  }
  report.text += aligned_table(rows, 2);
  if (model.index_pattern().find('S') != std::string::npos) {
    report.text += concat("  IndexShare pattern ", model.index_pattern(), "\n");
  }
}

void add_parts(Report& report, const Model& model, const std::vector<ModelPart>& parts, bool from_files) {
  std::vector<TableRow> rows{{"part", "precision", "tensors", "parameters", "size"}};
  const auto describe = [&](const ModelPart& part) -> Json {
    rows.push_back({std::string(part.name), join(part.precisions), grouped_digits(part.totals.tensors),
                    grouped_digits(part.parameters), human_bytes(static_cast<double>(part.totals.bytes))});
    return {{"parameters", part.parameters},
            {"precisions", part.precisions},
            {"tensors", part.totals.tensors},
            {"elements", part.totals.elements},
            {"bytes", part.totals.bytes}};
  };
  ModelPart all{"all"};
  Json by_part;
  for (const ModelPart& part : parts) {
    by_part[std::string(part.name)] = describe(part);
    all.parameters += part.parameters;
    all.precisions.insert(part.precisions.begin(), part.precisions.end());
    all.totals += part.totals;
  }
  report.data.update(describe(all));
  report.data.update(
      {{"active_parameters", active_parameters(model)}, {"parts", by_part}, {"from", from_files ? "files" : "config"}});
  report.text += concat("\n", from_files ? "In the files" : "By the config, as no weights were read", ":\n",
                        aligned_table(rows, 2), "  A token passes through ",
                        counted(active_parameters(model), "parameter"), ".\n");
}

void add_names(Report& report, const char* key, const std::vector<std::string>& names, const char* meaning) {
  report.data[key] = names;
  if (!names.empty()) {
    report.text += concat("\n", counted(std::ssize(names), "tensor"), meaning, ": ", list_some(names), "\n");
  }
}

void add_findings(Report& report, const TensorFindings& findings) {
  add_names(report, "missing", findings.missing, " missing");
  add_names(report, "misshapen", findings.misshapen, " of another shape than the config's");
  add_names(report, "unknown", findings.unknown, " that the config has no place for");
  add_names(report, "unused", findings.unused, " carried through unused");
  if (findings.missing.empty() && findings.misshapen.empty() && findings.unknown.empty()) {
    report.text += "\nThe files fit the config.\n";
  }
}

constexpr std::array<std::string_view, 6> kColumns = {"attention", "key rows", "value rows", "MLP", "experts", "head"};

std::string_view column_of(const ModuleChange& entry) {
  if (!entry.rows.empty()) return entry.rows;
  if (!entry.layer) return "head";
  if (entry.module.find(".experts.") != std::string::npos) return "experts";
  return entry.module.find("mlp.") != std::string::npos ? "MLP" : "attention";
}

// A line for each layer, and a column for each part that has an adapter.
std::string change_table(const std::vector<ModuleChange>& changes, bool relative) {
  std::map<int64_t, std::map<std::string_view, Change>> layers;
  std::set<std::string_view> in_use;
  for (const ModuleChange& entry : changes) {
    layers[entry.layer.value_or(INT64_MAX)][column_of(entry)].add(entry.change);
    in_use.insert(column_of(entry));
  }
  TableRow heading{"layer"};
  for (const std::string_view column : kColumns) {
    if (in_use.contains(column)) heading.emplace_back(column);
  }
  std::vector<TableRow> rows{heading};
  for (const auto& [layer, parts] : layers) {
    TableRow& row = rows.emplace_back(1, layer == INT64_MAX ? "" : concat(layer));
    for (size_t column = 1; column < heading.size(); ++column) {
      const auto found = parts.find(heading[column]);
      const double squared = found == parts.end() ? 0 : found->second.adapter / (relative ? found->second.base : 1);
      row.push_back(found == parts.end() ? "" : concat(std::scientific, std::setprecision(2), std::sqrt(squared)));
    }
  }
  return aligned_table(rows);
}

void add_adapter(Report& report, const AdapterFindings& findings, bool relative) {
  Json& changes = report.data["adapter_changes"] = Json::array();
  for (const auto& [layer, module, rows, change] : findings.changes) {
    changes.push_back({{"layer", layer ? Json(*layer) : Json()},
                       {"module", module},
                       {"rows", rows.empty() ? "all" : rows},
                       {"norm", std::sqrt(change.adapter)},
                       {"relative", relative ? Json(std::sqrt(change.adapter / change.base)) : Json()}});
  }
  report.text +=
      concat("\nThe norm of the adapter's change", relative ? ", over that of the weights that it adapts" : "", ":\n",
             change_table(findings.changes, relative));
  add_names(report, "adapter_whole", findings.whole, " that the adapter holds whole");
  add_names(report, "adapter_unknown", findings.unknown, " of the adapter with no module in use");
}

}  // namespace

void run_inspect(const Options& options, World& world) {
  const Sources names = sources(options);
  TextWorker worker;
  const auto [config, folder] = find_config(names.model, worker, world);
  const ModelSettings settings = model_settings(options);
  const Mesh mesh;
  Model model(config, settings, mesh);
  std::optional<Weights> weights;
  if (fs::is_directory(names.model) && has_tensor_files(folder, "model")) {
    const bool cut = model.layers() < model.config().size("num_hidden_layers");
    weights = read_model_weights(folder, config, in_first_layers(cut ? settings.layers : std::nullopt));
  }

  Report report;
  add_architecture(report, model);
  const std::vector<TensorInfo> tensors = weights ? weights->list() : published_tensors(config, settings);
  add_parts(report, model, sort_into_parts(model, tensors), weights.has_value());
  if (weights) add_findings(report, compare_with_files(model, *weights));
  if (names.adapter) {
    const fs::path adapter = find_adapter(*names.adapter, /*with_weights=*/true, worker, world);
    add_adapter(report,
                measure_adapter(model, PeftAdapter::read(adapter, model.config()), weights ? &*weights : nullptr),
                weights.has_value());
  }
  report.text.pop_back();
  print_result(options, world, report.data, report.text);
}

}  // namespace gloam::cli
