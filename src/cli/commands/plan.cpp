#include "base/table.h"
#include "cli/commands.h"
#include "cli/resumed_options.h"
#include "cli/settings.h"
#include "cli/settings/planning.h"
#include "formats/peft.h"
#include "plan/layout_search.h"
#include "plan/micro_batch_size.h"
#include "tasks/memory.h"
#include "weights/adapters.h"
#include "weights/inventory.h"
#include "weights/sources.h"
#include "weights/tuning.h"

namespace gloam::cli {
namespace {

constexpr int64_t kLayoutsShown = 5;

using Figures = std::vector<std::pair<std::string, double>>;

Figures figures_of(const RankMemory& memory) {
  return {{"frozen", memory.frozen},       {"trained", memory.trained},         {"gradients", memory.gradients},
          {"optimizer", memory.optimizer}, {"activations", memory.activations}, {"temporaries", memory.temporaries},
          {"program", memory.program}};
}

Figures figures_of(const HostMemory& host) {
  return {{"frozen", host.frozen},
          {"activations", host.activations},
          {"optimizer", host.optimizer},
          {"program", host.program}};
}

Figures figures_of(const Traffic& sent) {
  return {{"tensor", sent.tensor},     {"context", sent.context}, {"expert", sent.expert}, {"pipeline", sent.pipeline},
          {"replicas", sent.replicas}, {"host", sent.host},       {"disk", sent.disk}};
}

Json to_json(const Figures& figures) {
  Json bytes;
  for (const auto& [name, value] : figures) bytes[name] = std::llround(value);
  return bytes;
}

TableRow to_row(const char* title, const Figures& figures) {
  std::vector<std::string> parts;
  double total = 0;
  for (const auto& [name, value] : figures) {
    if (value > 0) parts.push_back(concat(name, " ", human_bytes(value)));
    total += value;
  }
  return {concat("  ", title), human_bytes(total), join(parts)};
}

Json to_json(const Candidate& candidate, double step_tokens) {
  const auto& [layout, estimate] = candidate;
  return {{"flags", layout_flags(layout)},
          {"ranks", layout.ranks},
          {"micro_batch_tokens", micro_batch_tokens(layout.execution)},
          {"step_seconds", estimate.seconds},
          {"tokens_per_second", step_tokens / estimate.seconds},
          {"weights_on_disk_bytes", std::llround(estimate.spilled)},
          {"peak_memory_bytes", std::llround(estimate.memory.total())},
          {"memory", to_json(figures_of(estimate.memory))},
          {"host_memory", layout.gpu ? to_json(figures_of(estimate.host)) : Json()},
          {"traffic", to_json(figures_of(estimate.traffic))}};
}

// Two digits, since more would claim too much.
std::string roughly(double value) {
  const double unit = std::pow(10, std::floor(std::log10(value)) - 1);
  const double rounded = std::round(value / unit) * unit;
  return rounded >= 10 ? grouped_digits(std::llround(rounded)) : concat(rounded);
}

std::string to_text(const Candidate& candidate, double step_tokens) {
  const auto& [layout, estimate] = candidate;
  std::vector<TableRow> rows{{"  estimated step", roughly(estimate.seconds) + " s",
                              concat("about ", roughly(step_tokens / estimate.seconds), " tokens a second")},
                             to_row("memory of a rank", figures_of(estimate.memory))};
  if (layout.gpu) rows.push_back(to_row("memory of a host", figures_of(estimate.host)));
  if (estimate.spilled > 0) {
    rows.push_back({"  left on the disk", human_bytes(estimate.spilled),
                    "of frozen weights, which the host cannot hold and every pass reads again"});
  }
  if (estimate.traffic.between_ranks() + estimate.traffic.host + estimate.traffic.disk > 0) {
    rows.push_back(to_row("traffic of a rank", figures_of(estimate.traffic)));
  }
  rows.push_back({"  micro-batch", grouped_digits(micro_batch_tokens(layout.execution)), "tokens at most"});
  return concat("  ", layout_flags(layout), "\n", aligned_table(rows, 3));
}

// Without a dataset, every sample has --max-length tokens, or the usual number.
Workload planned_workload(const TrainSettings& settings, const Model& model, const fs::path& folder,
                          TextWorker& worker) {
  const DataSettings& data = settings.job.data;
  const int64_t length = data.max_length.value_or(DataSettings::kUsualLength);
  if (data.sources.empty()) return {settings.order.examples_in_step(length), length, length};
  return workload_of(Dataset(data, folder, model.config().size("vocab_size"), worker), settings.order);
}

void declare_what_trains(Model& model, const TuningSettings& tuning, std::optional<LoraConfig> adapter) {
  if (!adapter && tuning.tuner == Tuner::kLora) adapter = new_adapter_config(model, tuning, "");
  if (adapter) declare_adapter(model, *adapter);
  if (adapter && tuning.tuner == Tuner::kLora) model.set_dropout(tuning.dropout.value_or(adapter->dropout()));
  choose_what_trains(model, tuning, adapter ? whole_tensors(model, *adapter) : std::vector<WholeTensor>());
}

std::string describe_search(const SearchResult& found, double step_tokens, const Layout& asked,
                            const Capacity& capacity, int64_t shown) {
  const std::string hardware = concat(counted(asked.ranks, asked.gpu ? "GPU" : "CPU rank"), " with ",
                                      human_bytes(capacity.device), asked.ranks > 1 ? " each" : "");
  if (found.fitting.empty()) {
    return concat("No layout fits ", hardware, ". Try a lower --max-length, --batch-size or --micro-batch-tokens",
                  asked.execution.type == at::kFloat ? ", or --dtype bfloat16" : "", ". The smallest is:\n",
                  found.smallest ? to_text(*found.smallest, step_tokens) : "");
  }
  const bool needs_disk = found.fitting.front().estimate.spilled > 0;
  std::string text =
      concat(needs_disk ? "Layouts that run from the disk on " : "Layouts that fit ", hardware, ", fastest first",
             shown < std::ssize(found.fitting) ? concat(" (", shown, " of ", found.fitting.size(), ")") : "", ":\n");
  for (const Candidate& candidate : found.fitting | std::views::take(shown)) text += to_text(candidate, step_tokens);
  return text;
}

std::string describe_limits(const Options& options, const Layout& asked, const Workload& step) {
  const bool is_sft = options.get<std::string>("objective") == "sft";
  return concat("All figures are estimates, and traffic is for one step. Times are for ",
                asked.gpu ? concat("the ", planned_card(options).name, "'s rates") : "this machine's processor",
                is_sft ? "."
                       : concat(", and leave out ", step.in_flight > 0 ? "drawing the answers and " : "",
                                "any pass of a reference."),
                asked.gpu && !options.given("host-memory")
                    ? " Without --host-memory, the host is taken to hold what is offloaded."
                    : "");
}

}  // namespace

void run_plan(const Options& typed, World& world) {
  const Options options = with_those_of_earlier_run(typed, world);
  const TrainSettings settings = train_settings(options, world);
  Layout asked = asked_layout(options, settings);
  const Capacity capacity = planned_capacity(options, asked);

  TextWorker worker;
  const auto [config, folder] = find_config(settings.job.sources.model, worker, world);
  const std::vector<TensorInfo> tensors = published_tensors(config, settings.job.model);
  const Mesh mesh;
  std::optional<LoraConfig> adapter;
  if (const std::optional<std::string>& name = settings.job.sources.adapter) {
    adapter = LoraConfig::read(find_adapter(*name, /*with_weights=*/false, worker, world));
  }
  Model model(adapter ? config_under(*adapter, config) : config, settings.job.model, mesh);
  declare_what_trains(model, settings.tuning, adapter);
  const Estimator estimator(model, tensors, settings.optimizer,
                            under_method(planned_workload(settings, model, folder, worker), settings.job, world),
                            planned_hardware(options, asked, capacity));
  estimator.require_possible(asked.mesh);
  const SearchResult found = search_layouts(estimator, asked, open_choices(options, asked), capacity);
  keep_recorded_micro_batch_size(asked, settings.earlier_micro_batches);
  asked.execution = settled_for_training(estimator, asked, capacity);
  const Candidate given{asked, estimator(asked)};
  const bool runs = capacity.holds(asked, given.estimate);
  const bool fits = runs && given.estimate.spilled == 0;
  const char* shortfall = runs ? "do not fit the host's memory, and would run from the disk" : "do not fit";

  Totals totals;
  for (const TensorInfo& tensor : tensors) totals.add(tensor);
  const Workload& step = estimator.workload();
  const auto step_tokens = static_cast<double>(step.samples * step.typical);
  Json data{{"tensors", totals.tensors},
            {"elements", totals.elements},
            {"bytes", totals.bytes},
            {"trained_parameters", estimator.trained_elements()},
            {"device", asked.gpu ? "cuda" : "cpu"},
            {"dtype", dtype_name(asked.execution.type)},
            {"fits", fits},
            {"runs", runs}};
  data.update(to_json(given, step_tokens));
  data["layouts"] = Json::array();
  const std::optional<int64_t> limit = options.find<int64_t>("limit");
  for (const Candidate& candidate : found.fitting | std::views::take(limit.value_or(INT32_MAX))) {
    data["layouts"].push_back(to_json(candidate, step_tokens));
    data["layouts"].back()["relative_time"] = candidate.estimate.seconds / found.fitting.front().estimate.seconds;
  }
  print_result(options, world, data,
               concat(config.text("model_type"), ", ", counted(model.layers(), "layer"), ": ",
                      counted(totals.elements, "element"), " in ", counted(totals.tensors, "tensor"), ", ",
                      human_bytes(static_cast<double>(totals.bytes)), "\nTraining ",
                      counted(estimator.trained_elements(), "parameter"), " on ", counted(step.samples, "sample"),
                      " of up to ", counted(step.longest, "token"), " a step, in ", dtype_name(asked.execution.type),
                      "\n\nThe options as given ", fits ? "fit" : shortfall, ":\n", to_text(given, step_tokens), "\n",
                      describe_search(found, step_tokens, asked, capacity, limit.value_or(kLayoutsShown)), "\n",
                      describe_limits(options, asked, step)));
}

}  // namespace gloam::cli
