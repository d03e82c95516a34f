// shardwise.Communicator.
#include "python/binding/classes.hpp"

namespace shardwise::python {
namespace {

void create_comm(Communicator* self, const std::string& device, std::optional<int> rank,
                 std::optional<int> size, const std::optional<std::string>& job,
                 std::optional<double> timeout, const std::optional<std::string>& master,
                 std::optional<int> mpi_comm, const std::optional<StoreObject>& store,
                 const std::optional<TransportObject>& transport, bool lightweight) {
  const Place place = Place::parse(device);
  const auto store_calls = store ? wrap(*store) : nullptr;
  const auto transport_calls = transport ? wrap(*transport) : nullptr;
  const sw_comm_options options{sizeof options,
                                place.device,
                                place.index,
                                rank.value_or(-1),
                                size.value_or(-1),
                                c_text(job),
                                timeout.value_or(0),
                                c_text(master),
                                mpi_comm ? &*mpi_comm : nullptr,
                                store ? &store_calls->table : nullptr,
                                transport ? &transport_calls->table : nullptr,
                                lightweight ? 1 : 0,
                                0};
  sw_comm* raw = nullptr;
  const sw_status status = unchecked([&] { return sw_comm_create(&options, &raw); });
  if (status != SW_OK && store && store_calls->raised) std::rethrow_exception(store_calls->raised);
  check(status);
  new (self) Communicator(raw, transport_calls);
}

std::optional<Communicator> split(Communicator& comm, std::optional<int> color, int key) {
  sw_comm* part = nullptr;
  comm.call(sw_comm_split, color.value_or(-1), key, &part);
  return part != nullptr ? std::optional(Communicator(part, comm.holdings->transport))
                         : std::nullopt;
}

// This does not reserve the handle, since another thread's call may hold it.
void abort_comm(Communicator& comm) {
  check(unchecked([handle = comm.shared()] { return sw_comm_abort(handle.get()); }));
}

std::optional<std::string> interface_of(Communicator& comm) {
  sw_bytes* name = nullptr;
  check(sw_comm_interface(comm.shared().get(), &name));
  return name != nullptr ? std::optional<std::string>(to_bytes(name).c_str()) : std::nullopt;
}

Array allocate(Communicator& comm, size_t count, const std::string& type) {
  const sw_dtype dtype = to_dtype(type);
  require(count <= SIZE_MAX / 128, "count is too large");
  require(bytes_of(dtype, 1) > 0, "a packed type cannot be allocated: use uint8");
  void* data = nullptr;
  comm.call(sw_comm_alloc, bytes_of(dtype, count), &data);
  return view(data, {count}, dtype, comm.place, comm.shared());
}

}  // namespace

Communicator::Communicator(sw_comm* raw, KeepAlive transport)
    : Communicator(raw, std::make_shared<CommHoldings>(CommHoldings{std::move(transport), {}})) {}

Communicator::Communicator(sw_comm* raw, std::shared_ptr<CommHoldings> kept)
    : Handle(raw, sw_comm_destroy, kept),
      holdings(std::move(kept)),
      rank(sw_comm_rank(raw)),
      size(sw_comm_size(raw)),
      place{sw_comm_device_index(raw) < 0 ? SW_DEVICE_HOST : SW_DEVICE_CUDA,
            sw_comm_device_index(raw)} {}

void bind_comm(nb::module_& module) {
  const auto none = nb::none();
  nb::class_<Communicator> type(
      module, "Communicator",
      "The ranks of a job. Every rank makes the same collective calls, in the same order.");
  type.def("__init__", create_comm, "device"_a = "cpu", nb::kw_only(), "rank"_a = none,
           "size"_a = none, "job"_a = none, "timeout"_a = none, "master"_a = none,
           "mpi_comm"_a = none, "store"_a = none, "transport"_a = none, "lightweight"_a = false,
           "Joins the other ranks: by default the launcher's, or none if there is no launcher.\n"
           "`mpi_comm` is mpi4py's `comm.py2f()`. A `lightweight` one takes little GPU memory,\n"
           "and is for creating engines and for small values.")
      .def_ro("rank", &Communicator::rank)
      .def_ro("size", &Communicator::size)
      .def_prop_ro("device", [](const Communicator& comm) { return comm.place.name(); })
      .def_prop_ro("interface", interface_of,
                   "The network interface that leads to the other machines, or None if shared\n"
                   "memory reaches all the ranks.")
      .def("split", split, "color"_a.none(), "key"_a = 0,
           "Returns a communicator of the ranks with this color, by key and rank. Collective.")
      .def("alloc", allocate, "count"_a, "dtype"_a = "float32",
           "Zeroed memory that peers address directly, which lasts as long as the communicator.\n"
           "Collective.")
      .def("check", forwarding<sw_comm_check, Communicator>,
           "Raises the communicator's failure, if it has had one.")
      .def("abort", abort_comm,
           "Fails the communicator on all ranks, which ends its waiting calls. Any thread may\n"
           "call it, also while another is in a call.")
      .def("wait", forwarding<sw_comm_wait, Communicator>,
           "Waits until this rank's calls so far are done.");
  closable(type, "Leaves the job, once no array from `alloc` is left.");
  bind_collectives(type);
  bind_messages(module, type);
}

}  // namespace shardwise::python
