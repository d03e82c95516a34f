// shardwise.Communicator.
#include "python/binding/classes.hpp"

namespace shardwise::python {
namespace {

using MaybeArray = std::optional<Array>;

sw_op to_op(const std::string& name) {
  return static_cast<sw_op>(choose(name, {"sum", "avg", "prod", "min", "max"}, "op"));
}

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

// Which of a collective's arrays hold a slice for each rank.
enum class Sliced : uint8_t { kNeither, kSend, kRecv, kBoth };

// The arrays of a collective, checked against each other.
struct Operands {
  Operands(const Communicator& comm, const MaybeArray& from, const MaybeArray& to, Sliced sliced,
           const AnyStream& any_stream)
      : work(comm.place, any_stream),
        recv(work.write(to, "recv")),
        send(from && to && from->is(*to) ? recv : work.read(from, "send")) {
    const size_t sends = sliced == Sliced::kSend || sliced == Sliced::kBoth ? comm.size : 1;
    const size_t recvs = sliced == Sliced::kRecv || sliced == Sliced::kBoth ? comm.size : 1;
    const Buffer& one = from ? send : recv;
    require(one.array.size() % (from ? sends : recvs) == 0,
            "the array does not divide evenly among the ranks");
    require(!from || !to || send.array.dtype() == recv.array.dtype(),
            "send and recv have different types");
    count = one.count / (from ? sends : recvs);
    dtype = one.dtype;
    recv.of(dtype, count * recvs);
  }

  // Calls `function(send, recv, count, dtype, extras..., comm, stream)`.
  template <class Function, class... Extras>
  void run(Communicator& comm, Function function, Extras... extras) const {
    if constexpr ((std::is_same_v<Extras, sw_op> || ...)) send.of_known_type();
    comm.call_on(work, function, send.data, recv.data, count, dtype, extras...);
  }

  StreamUse work;
  Buffer recv;
  Buffer send;
  size_t count = 0;
  sw_dtype dtype = SW_U8;
};

// A collective that copies slices between all ranks.
template <auto kFunction, Sliced kSliced>
void copy_slices(Communicator& comm, const Array& send, const Array& recv,
                 const AnyStream& stream) {
  Operands(comm, send, recv, kSliced, stream).run(comm, kFunction);
}

// A collective that copies slices to or from the root. Only the root has the sliced array.
template <auto kFunction, Sliced kSliced, class Send, class Recv>
void copy_rooted(Communicator& comm, const Send& send, const Recv& recv, int root,
                 const AnyStream& stream) {
  Operands(comm, send, recv, kSliced, stream).run(comm, kFunction, root);
}

template <auto kFunction, Access kAccess>
void send_or_recv(Communicator& comm, const Array& array, int peer, const AnyStream& stream) {
  const StreamUse work(comm.place, stream);
  const Buffer buffer = work.take(array, "array", kAccess);
  comm.call_on(work, kFunction, buffer.data, buffer.count, buffer.dtype, peer);
}

void bind_collectives(nb::class_<Communicator>& type) {
  using Text = const std::string&;
  using Comm = Communicator&;
  using On = const AnyStream&;
  const auto stream = "stream"_a = nb::none();
  const auto op = "op"_a = "sum";
  const auto root = "root"_a = 0;
  const auto optional_recv = "recv"_a = nb::none();
  type.def(
          "all_reduce",
          [](Comm c, const Array& send, const MaybeArray& recv, Text how, On s) {
            Operands(c, send, recv.value_or(send), Sliced::kNeither, s)
                .run(c, sw_all_reduce, to_op(how));
          },
          "send"_a, optional_recv, nb::kw_only(), op, stream,
          "Combines `send` over the ranks, in place unless there is a `recv`. `op` is sum, avg,\n"
          "prod, min or max.")
      .def(
          "reduce",
          [](Comm c, const Array& send, const MaybeArray& recv, Text how, int to, On s) {
            const MaybeArray result = to == c.rank ? recv.value_or(send) : MaybeArray();
            Operands(c, send, result, Sliced::kNeither, s).run(c, sw_reduce, to_op(how), to);
          },
          "send"_a, optional_recv, nb::kw_only(), op, root, stream,
          "As `all_reduce`, but only the root gets the result.")
      .def(
          "reduce_scatter",
          [](Comm c, const Array& send, const Array& recv, Text how, On s) {
            Operands(c, send, recv, Sliced::kSend, s).run(c, sw_reduce_scatter, to_op(how));
          },
          "send"_a, "recv"_a, nb::kw_only(), op, stream,
          "Combines `send` over the ranks, and leaves this rank's slice of the result in `recv`.")
      .def("all_gather", copy_slices<sw_all_gather, Sliced::kRecv>, "send"_a, "recv"_a,
           nb::kw_only(), stream, "Copies each rank's `send` to its slice of every rank's `recv`.")
      .def("gather", copy_rooted<sw_gather, Sliced::kRecv, Array, MaybeArray>, "send"_a,
           optional_recv, nb::kw_only(), root, stream,
           "As `all_gather`, but only the root has a `recv`.")
      .def("scatter", copy_rooted<sw_scatter, Sliced::kSend, MaybeArray, Array>, "send"_a.none(),
           "recv"_a, nb::kw_only(), root, stream,
           "Copies each slice of the root's `send` to that rank's `recv`.")
      .def(
          "broadcast",
          [](Comm c, const Array& array, int from, On s) {
            Operands(c, array, array, Sliced::kNeither, s).run(c, sw_broadcast, from);
          },
          "array"_a, nb::kw_only(), root, stream, "Gives every rank's array the root's values.")
      .def("all_to_all", copy_slices<sw_all_to_all, Sliced::kBoth>, "send"_a, "recv"_a,
           nb::kw_only(), stream,
           "Copies slice j of rank i's `send` to slice i of rank j's `recv`.")
      .def(
          "barrier",
          [](Comm c, const std::optional<std::string>& name, On s) {
            const StreamUse work(c.place, s);
            if (name) return c.call_on(work, sw_barrier_named, c_text(name));
            c.call_on(work, sw_barrier);
          },
          "name"_a = nb::none(), nb::kw_only(), stream,
          "Waits for all ranks. Those that give different names get an error.")
      .def("send", send_or_recv<sw_send, Access::kRead>, "array"_a, "to"_a, nb::kw_only(), stream,
           "Sends an array. That is done once it has been received.")
      .def("recv", send_or_recv<sw_recv, Access::kWrite>, "array"_a, "source"_a, nb::kw_only(),
           stream)
      .def(
          "send_recv",
          [](Comm c, const Array& send, int to, const Array& recv, int from, On s) {
            const StreamUse work(c.place, s);
            const Buffer out = work.read(send, "send");
            const Buffer in = work.write(recv, "recv");
            in.of(out.dtype, in.count);
            c.call_on(work, sw_send_recv, out.data, out.count, to, in.data, in.count, from,
                      in.dtype);
          },
          "send"_a, "to"_a, "recv"_a, "source"_a, nb::kw_only(), stream,
          "A send and a receive that make progress together.");
}

std::optional<Communicator> split(Communicator& comm, std::optional<int> color, int key) {
  sw_comm* part = nullptr;
  comm.call(sw_comm_split, color.value_or(-1), key, &part);
  return part != nullptr ? std::optional(Communicator(part, comm.transport)) : std::nullopt;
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

Communicator::Communicator(sw_comm* raw, KeepAlive callers_transport)
    : Handle(raw, sw_comm_destroy, callers_transport),
      transport(std::move(callers_transport)),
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
}

}  // namespace shardwise::python
