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
  nb::class_<Communicator> type(module, "Communicator", R"(
Connects the ranks of a job, for collectives and for engines. Every rank must create it.

With no arguments it joins the ranks of the launcher, or is a single rank if there is no launcher.
Every rank makes the same collective calls, in the same order. Arrays are contiguous and on the
communicator's device. Give at most one of `master`, `mpi_comm`, `store` and `transport`.

Args:
    device: "cpu", "cuda" for the local rank's GPU, or "cuda:N".
    rank: This process's rank. By default it is the one in `mpi_comm`, or the launcher's.
    size: The number of ranks. Give it together with `rank`.
    job: A name that the ranks share and no other running job has. With `rank` and `size`, it is all
        that ranks on one machine need. By default it is the launcher's.
    timeout: The seconds that any wait for other ranks may last. By default it is
        `SHARDWISE_TIMEOUT`, or 600.
    master: "host:port", where rank 0 listens until all ranks have come.
    mpi_comm: An MPI communicator of the ranks, as mpi4py's `comm.py2f()` gives it.
    store: A key-value store through which the ranks find each other.
    transport: Your framework's messages, through which the ranks find each other, and which carry
        the host's collectives between machines.
    lightweight: Takes less GPU memory over NCCL, for a communicator that only creates engines and
        carries small values. Its large calls are slow, and on a GPU it has no tagged messages.)");
  type.def("__init__", create_comm, "device"_a = "cpu", nb::kw_only(), "rank"_a = none,
           "size"_a = none, "job"_a = none, "timeout"_a = none, "master"_a = none,
           "mpi_comm"_a = none, "store"_a = none, "transport"_a = none, "lightweight"_a = false);
  type.def_ro("rank", &Communicator::rank, "This process's number among the ranks, from 0.");
  type.def_ro("size", &Communicator::size, "The number of ranks.");
  type.def_prop_ro(
      "device", [](const Communicator& comm) { return comm.place.name(); },
      "The name of the device that its arrays and engines are on.");
  type.def_prop_ro("interface", interface_of, R"(
The network interface to the other machines, or None if shared memory reaches all ranks.)");
  def_repr(type, {"device", "rank", "size"});
  type.def("split", split, "color"_a.none(), "key"_a = 0, R"(
Divides the ranks into smaller communicators. Every rank must call it.

Args:
    color: Ranks that give the same color get a communicator together. None joins none.
    key: The new ranks are in the order of their keys, and then of their old ranks.

Returns:
    The new communicator, which may outlive this one, or None if the color is None or negative.)");
  type.def("alloc", allocate, "count"_a, "dtype"_a = "float32", R"(
Allocates zeroed memory that the other ranks can address directly. Every rank must call it.

On one machine, collectives on this memory stage no copy, except over NCCL. The memory lasts as long
as the communicator.

Args:
    count: The number of elements, which is the same on every rank.
    dtype: The name of their type.

Returns:
    A flat array for your framework's `from_dlpack`.)");
  type.def("check", forwarding<sw_comm_check, Communicator>,
           "Raises the communicator's failure, if it has had one. It does not wait.");
  type.def("abort", abort_comm, R"(
Fails the communicator on all ranks with `PeerError`, which ends the calls that wait.

One rank may call it alone, from any thread, also while another thread is in a call. Its splits and
engines go on.)");
  type.def("wait", forwarding<sw_comm_wait, Communicator>,
           "Waits until this rank's calls so far are done. One rank may call it alone.");
  closable(type, R"(
Leaves the job, once no array from `alloc` is left. It needs no other rank.

A rank that still waits for this one gets an error. The end of a `with` block calls this method.)");
  bind_collectives(type);
  bind_messages(module, type);
}

}  // namespace shardwise::python
