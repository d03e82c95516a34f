// The collectives of shardwise.Communicator.
#include "python/binding/classes.hpp"

namespace shardwise::python {
namespace {

using MaybeArray = std::optional<Array>;
using Counts = std::vector<size_t>;
using Text = const std::string&;
using Comm = Communicator&;
using On = const AnyStream&;
using Scale = std::optional<double>;

// Returns the type in which an array is reduced. A Buffer counts some of those as bytes.
sw_dtype reduced_type(const Buffer& buffer) {
  if (buffer.stored_type && *buffer.stored_type <= SW_F8_E5M2) return *buffer.stored_type;
  fail(SW_ERROR_ARGUMENT, std::string(buffer.name) + " must be of float64, float32, float16, " +
                              "bfloat16, float8_e4m3fn, float8_e5m2, an integer type or bool");
}

// Calls `reduce(op, comm)` with the operation of a name and a scale.
template <class Reduce>
void with_op(Comm comm, Text name, Scale scale, const Reduce& reduce) {
  auto op = static_cast<sw_op>(
      choose(name, {"sum", "avg", "prod", "min", "max", "and", "or", "xor"}, "op"));
  require(!scale || op == SW_OP_SUM, "only a sum takes a scale");
  comm.call([&](sw_comm* raw) {
    if (!scale) return reduce(op, raw);
    sw_status status = sw_op_create_scaled_sum(*scale, raw, &op);
    if (status != SW_OK) return status;
    status = reduce(op, raw);
    std::ignore = sw_op_destroy(op, raw);
    return status;
  });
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
    comm.call_on(work, function, send.data, recv.data, count, dtype, extras...);
  }
  // The same for a reduction, whose operation comes before the extras.
  template <class Function, class... Extras>
  void reduce(Comm comm, Function function, Text how, Scale scale, Extras... extras) const {
    const sw_dtype type = reduced_type(send);
    const size_t values = bytes_of(dtype, count) / bytes_of(type, 1);
    with_op(comm, how, scale, [&](sw_op op, sw_comm* raw) {
      return function(send.data, recv.data, values, type, op, extras..., raw, work.stream());
    });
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

// Checks an array's count for each rank, and returns them in the units of its Buffer.
Counts counts_in(const Buffer& buffer, Counts counts, const Communicator& comm) {
  size_t left = buffer.array.size();
  bool fits = std::ssize(counts) == comm.size;
  for (size_t& count : counts) {
    fits = fits && count <= left;
    left -= count;
    if (fits && count > 0) count *= buffer.count / buffer.array.size();
  }
  if (fits && left == 0) return counts;
  fail(SW_ERROR_ARGUMENT, std::string("the counts of ") + buffer.name +
                              " must be one for each of " + std::to_string(comm.size) +
                              " ranks, and add up to its " + std::to_string(buffer.array.size()) +
                              " elements");
}

// The arrays of a collective with a count for each rank. Either may be absent.
struct UnevenOperands {
  UnevenOperands(const Communicator& comm, const MaybeArray& from, const MaybeArray& to, On stream)
      : work(comm.place, stream), send(work.read(from, "send")), recv(work.write(to, "recv")) {
    require(!from || !to || send.array.dtype() == recv.array.dtype(),
            "send and recv have different types");
  }

  StreamUse work;
  Buffer send;
  Buffer recv;
};

constexpr const size_t* kPacked = nullptr;

void all_to_all_v(Comm comm, const Array& from, const Counts& send_counts, const Array& to,
                  const Counts& recv_counts, On stream) {
  const auto [work, send, recv] = UnevenOperands(comm, from, to, stream);
  const Counts sent = counts_in(send, send_counts, comm);
  const Counts received = counts_in(recv, recv_counts, comm);
  comm.call_on(work, sw_all_to_all_v, send.data, sent.data(), kPacked, recv.data, received.data(),
               kPacked, send.dtype);
}

void all_gather_v(Comm comm, const Array& from, const Array& to, const Counts& given, On stream) {
  const auto [work, send, recv] = UnevenOperands(comm, from, to, stream);
  const Counts counts = counts_in(recv, given, comm);
  send.of(recv.dtype, counts[comm.rank]);
  comm.call_on(work, sw_all_gather_v, send.data, recv.data, counts.data(), kPacked, recv.dtype);
}

void reduce_scatter_v(Comm comm, const Array& from, const Counts& counts, const Array& to, Text how,
                      Scale scale, On stream) {
  const UnevenOperands arrays(comm, from, to, stream);
  const sw_dtype dtype = reduced_type(arrays.send);
  arrays.recv.of(arrays.send.dtype, counts_in(arrays.send, counts, comm)[comm.rank]);
  with_op(comm, how, scale, [&](sw_op op, sw_comm* raw) {
    return sw_reduce_scatter_v(arrays.send.data, counts.data(), kPacked, arrays.recv.data, dtype,
                               op, raw, arrays.work.stream());
  });
}

void gather_v(Comm comm, const Array& from, const MaybeArray& to, const Counts& given, int root,
              On stream) {
  require(to || comm.rank != root, "the root needs a recv");
  const auto [work, send, recv] = UnevenOperands(comm, from, to, stream);
  const Counts counts = comm.rank == root ? counts_in(recv, given, comm) : Counts();
  comm.call_on(work, sw_gather_v, send.data, send.count, recv.data, counts.data(), kPacked,
               send.dtype, root);
}

void scatter_v(Comm comm, const MaybeArray& from, const Array& to, const Counts& given, int root,
               On stream) {
  require(from || comm.rank != root, "the root needs a send");
  const auto [work, send, recv] = UnevenOperands(comm, from, to, stream);
  const Counts counts = comm.rank == root ? counts_in(send, given, comm) : Counts();
  comm.call_on(work, sw_scatter_v, send.data, counts.data(), kPacked, recv.data, recv.count,
               recv.dtype, root);
}

// Older releases of PyTorch export 8-bit floats only as bytes, and this gives them their type back.
Array view_bytes_as(Comm comm, const Array& bytes, Text name) {
  const auto buffer = std::make_shared<const Buffer>(bytes, "bytes", Access::kWrite);
  const sw_dtype dtype = to_dtype(name);
  require(bytes_of(dtype, 1) == 1, "dtype must have 8 bits");
  return view(buffer->on(comm.place).data, {buffer->of(SW_U8, buffer->count).count}, dtype,
              comm.place, buffer);
}

void bind_uneven(nb::class_<Communicator>& type) {
  const auto stream = "stream"_a = nb::none();
  const auto root = "root"_a = 0;
  const auto optional_counts = "counts"_a = Counts();
  type.def("all_to_all_v", all_to_all_v, "send"_a, "send_counts"_a, "recv"_a, "recv_counts"_a,
           nb::kw_only(), stream,
           "As `all_to_all`, with the number of elements for each rank and from each rank.")
      .def("all_gather_v", all_gather_v, "send"_a, "recv"_a, "counts"_a, nb::kw_only(), stream,
           "As `all_gather`, with each rank's number of elements.")
      .def("reduce_scatter_v", reduce_scatter_v, "send"_a, "counts"_a, "recv"_a, nb::kw_only(),
           "op"_a = "sum", "scale"_a = nb::none(), stream,
           "As `reduce_scatter`, with each rank's number of elements.")
      .def("gather_v", gather_v, "send"_a, "recv"_a = nb::none(), optional_counts, nb::kw_only(),
           root, stream, "As `gather`. The root gives each rank's number of elements.")
      .def("scatter_v", scatter_v, "send"_a.none(), "recv"_a, optional_counts, nb::kw_only(), root,
           stream, "As `scatter`. The root gives each rank's number of elements.");
}

}  // namespace

void bind_collectives(nb::class_<Communicator>& type) {
  const auto stream = "stream"_a = nb::none();
  const auto op = "op"_a = "sum";
  const auto scale = "scale"_a = nb::none();
  const auto root = "root"_a = 0;
  const auto optional_recv = "recv"_a = nb::none();
  type.def(
          "all_reduce",
          [](Comm c, const Array& send, const MaybeArray& recv, Text how, Scale by, On s) {
            Operands(c, send, recv.value_or(send), Sliced::kNeither, s)
                .reduce(c, sw_all_reduce, how, by);
          },
          "send"_a, optional_recv, nb::kw_only(), op, scale, stream,
          "Combines `send` over the ranks, in place unless there is a `recv`. `op` is sum, avg,\n"
          "prod, min, max, and, or or xor. A sum of floats may be multiplied by a `scale`.")
      .def(
          "reduce",
          [](Comm c, const Array& send, const MaybeArray& recv, Text how, Scale by, int to, On s) {
            const MaybeArray result = to == c.rank ? recv.value_or(send) : MaybeArray();
            Operands(c, send, result, Sliced::kNeither, s).reduce(c, sw_reduce, how, by, to);
          },
          "send"_a, optional_recv, nb::kw_only(), op, scale, root, stream,
          "As `all_reduce`, but only the root gets the result.")
      .def(
          "reduce_scatter",
          [](Comm c, const Array& send, const Array& recv, Text how, Scale by, On s) {
            Operands(c, send, recv, Sliced::kSend, s).reduce(c, sw_reduce_scatter, how, by);
          },
          "send"_a, "recv"_a, nb::kw_only(), op, scale, stream,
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
          "Waits for all ranks. Those that give different names get an error.");
  type.def("view_bytes_as", view_bytes_as, "array"_a, "dtype"_a,
           "Returns an array of uint8 as another type of 8 bits, such as float8_e4m3fn, for a\n"
           "reduction. It shares the memory.");
  bind_uneven(type);
}

}  // namespace shardwise::python
