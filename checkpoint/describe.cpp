// Lists what an archive holds, for `shardwise checkpoint inspect`.
#include <ctime>

#include "checkpoint/archive.hpp"
#include "checkpoint/json.hpp"

namespace shardwise::checkpoint {
namespace {

struct BlobInfo {
  std::string name;
  std::optional<size_t> rank;
  uint64_t bytes;
};

struct Summary {
  uint64_t elements = 0;
  uint64_t bytes = 0;
  std::vector<BlobInfo> blobs;
};

Summary summarize(Archive& archive) {
  Summary summary;
  for (const StoredParam& param : archive.manifest().params)
    summary.elements += param.tie ? 0 : element_count(param.shape);
  for (size_t file = 0; file < archive.file_count(); ++file) {
    for (const TensorInfo& info : archive.file(file).tensors()) {
      summary.bytes += info.bytes();
      for (const bool per_rank : {false, true}) {
        const std::string prefix = blob_key("", per_rank);
        if (!archive.is_checkpoint() || !info.name.starts_with(prefix)) continue;
        summary.blobs.push_back(
            {.name = info.name.substr(prefix.size()) + archive.blob_suffix(file),
             .rank = per_rank ? std::optional(file % archive.ranks()) : std::nullopt,
             .bytes = info.bytes()});
      }
    }
  }
  return summary;
}

std::string date_of(int64_t microseconds) {
  const time_t seconds = microseconds / 1'000'000;
  tm parts{};
  std::array<char, 32> text{};
  strftime(text.data(), text.size(), "%FT%TZ", gmtime_r(&seconds, &parts));
  return text.data();
}

std::string scaler_line(const std::optional<Scaler::Progress>& scaler) {
  if (!scaler) return "";
  return cat("loss scale ", scaler->scale, ", after ", scaler->good_steps, " good steps\n");
}

std::string as_text(const Archive& archive, const Summary& summary) {
  const Manifest& m = archive.manifest();
  std::string text = archive.is_checkpoint()
                         ? cat("A checkpoint of format ", kFormatVersion, ", saved by ",
                               archive.ranks(), " ranks at ", date_of(m.time))
                         : cat("Safetensors weights in ", archive.file_count(), " files");
  text += cat("\n", summary.elements, " parameters in ", m.params.size(), " tensors; ",
              summary.bytes, " bytes of data\n");
  for (size_t i = 0; i < m.groups.size(); ++i) {
    text += cat("group ", i, ": ", m.groups[i].optimizer.describe(), "\n",
                scaler_line(m.groups[i].scaler));
  }
  text += scaler_line(m.scaler);
  if (m.frozen_checksum)
    text += cat("frozen weights are left out; checksum ", hex(*m.frozen_checksum), "\n");
  for (const BlobInfo& blob : summary.blobs) {
    text += cat("blob ", in_quotes(blob.name), blob.rank ? cat(" of rank ", *blob.rank) : "", ": ",
                blob.bytes, " bytes\n");
  }
  for (const StoredParam& p : m.params) {
    text += cat(in_quotes(p.name), " ", p.describe());
    if (p.tie) {
      text += cat(", tied to ", in_quotes(archive.owner(p).name));
    } else if (archive.is_checkpoint() && p.role == Role::kTrained) {
      text += cat(", group ", p.group, ", step ", p.step, p.states.empty() ? "" : ", with ",
                  joined(p.states, " ", in_quotes));
    } else if (archive.is_checkpoint()) {
      text += cat(", ", name_of(p.role));
    }
    text += '\n';
  }
  return text;
}

using OrderedJson = nlohmann::ordered_json;

OrderedJson object(std::initializer_list<std::pair<const char*, OrderedJson>> members) {
  return object_of<OrderedJson>(members);
}

OrderedJson param_json(const Archive& archive, const StoredParam& p) {
  OrderedJson json = object({{"name", p.name}, {"dtype", p.type->file_name}, {"shape", p.shape}});
  if (!archive.is_checkpoint()) return json;
  const StoredParam& owner = archive.owner(p);
  json["role"] = name_of(p.role);
  if (p.tie) json["tied_to"] = owner.name;
  if (p.role == Role::kTrained) {
    json.update(object({{"group", owner.group}, {"step", owner.step}, {"states", owner.states}}));
  }
  return json;
}

std::string as_json(const Archive& archive, const Summary& summary) {
  const Manifest& m = archive.manifest();
  OrderedJson json = object({{"format", archive.is_checkpoint() ? "shardwise" : "safetensors"}});
  if (archive.is_checkpoint()) {
    json.update(object(
        {{"version", kFormatVersion}, {"time", date_of(m.time)}, {"ranks", archive.ranks()}}));
  }
  json.update(object({{"elements", summary.elements}, {"bytes", summary.bytes}}));
  json["groups"] = OrderedJson::parse(format_groups(m.groups));
  if (m.scaler) {
    json["scaler"] = object({{"scale", m.scaler->scale}, {"good_steps", m.scaler->good_steps}});
  }
  if (m.frozen_checksum) json["frozen_checksum"] = hex(*m.frozen_checksum);
  for (const char* list : {"blobs", "parameters"}) json[list] = OrderedJson::array();
  for (const BlobInfo& blob : summary.blobs) {
    const OrderedJson rank = blob.rank ? OrderedJson(*blob.rank) : OrderedJson();
    json["blobs"].push_back(object({{"name", blob.name}, {"rank", rank}, {"bytes", blob.bytes}}));
  }
  for (const StoredParam& p : m.params) json["parameters"].push_back(param_json(archive, p));
  return json.dump(1, ' ', false, OrderedJson::error_handler_t::replace) + "\n";
}

}  // namespace

std::string describe(Archive& archive, bool json) {
  const Summary summary = summarize(archive);
  return json ? as_json(archive, summary) : as_text(archive, summary);
}

}  // namespace shardwise::checkpoint
