#include "sharding/tally.hpp"

namespace shardwise {

Tally::Tally(const Config& config, const Mesh& mesh)
    : mesh_(mesh),
      norm_type_(config.norm_type),
      own_(mesh.device().allocate((mesh.all().size() + 1 + config.params.size()) * sizeof(double))),
      totals_(mesh.device().allocate(own_.bytes())),
      norm_(mesh.device().allocate(sizeof(double))),
      verdict_(mesh.device().allocate(sizeof(Verdict))) {}

void Tally::take(Reducer& reducer, Stream stream) {
  Communicator& all = mesh_.all();
  std::vector<double> counts = {1};
  counts.insert(counts.end(), reducer.uses().begin(), reducer.uses().end());
  if (counts != uploaded_) {
    mesh_.device().upload(weight(own_), std::as_bytes(std::span(counts)), stream);
    uploaded_ = std::move(counts);
  }
  reducer.measure(own_.data<double>() + all.rank(), stream);
  all.run({{Kind::kAllReduce, Dtype::kF64, Op::kSum, 0, own_.bytes() / sizeof(double)},
           own_.data(),
           totals_.data(),
           "sw_engine_step or sw_engine_norm"},
          stream);
  mesh_.kernels().fold({norm_type_, totals_.data<double>()}, all.size(), norm_.data<double>(),
                       stream);
}

const Verdict* Tally::judge(const Clipping& clipping, Stream stream) {
  mesh_.kernels().judge({norm_.data<double>(), weight(totals_), nullptr, clipping},
                        verdict_.data<Verdict>(), stream);
  return verdict();
}

}  // namespace shardwise
