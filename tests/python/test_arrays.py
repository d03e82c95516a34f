"""The package without PyTorch, on NumPy's arrays."""

import gc
import pkgutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

import shardwise as sw
from ranks import on_ranks

view = np.from_dlpack


def floats(*values):
    return np.array(values, np.float32)


def test_needs_neither_pytorch_nor_numpy():
    code = "import sys, shardwise; shardwise.Communicator().barrier(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "shardwise._core" in modules and not {"torch", "numpy"} & set(modules)


def test_each_public_submodule_is_imported_at_its_first_use(monkeypatch):
    names = [each.name for each in pkgutil.iter_modules(sw.__path__) if each.name[0] != "_"]
    assert {"torch", "transformers"} <= set(names)
    monkeypatch.setattr(sw, "importlib", SimpleNamespace(import_module=lambda name: name))
    for name in set(names) - {"errors"}:
        assert sw.__getattr__(name) == f"shardwise.{name}"
    assert not hasattr(sw, "absent")


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "int64", "int32", "uint8"])
def test_collectives_match_numpy(dtype):
    inputs = np.random.default_rng(0).integers(0, 5, (3, 3, 4)).astype(dtype)

    @on_ranks(3)
    def _(rank):
        comm, own = sw.Communicator(), inputs[rank]
        assert (comm.rank, comm.size, comm.device) == (rank, 3, "cpu")
        whole, row, every = np.empty_like(own), np.empty_like(own[0]), np.empty_like(inputs)
        for op in ("sum", "prod", "min", "max"):
            comm.all_reduce(own, whole, op=op)
            assert (whole == getattr(inputs, op)(0)).all()
        comm.reduce_scatter(own, row)
        assert (row == inputs.sum(0)[rank]).all()
        comm.all_gather(own, every)
        assert (every == inputs).all()
        comm.all_to_all(own, whole)
        assert (whole == inputs[:, rank]).all()
        comm.scatter(own if rank == 1 else None, row, root=1)
        assert (row == inputs[1, rank]).all()
        every[:] = 0
        comm.gather(own, every if rank == 2 else None, root=2)
        assert (every == inputs).all() == (rank == 2)
        comm.send_recv(own, (rank + 1) % 3, whole, (rank - 1) % 3)
        assert (whole == inputs[rank - 1]).all()
        whole[:] = own
        comm.reduce(whole, root=1)
        assert (whole == (inputs.sum(0) if rank == 1 else own)).all()
        comm.broadcast(whole, root=1)
        assert (whole == inputs.sum(0)).all()


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "complex128"])
def test_other_types_can_be_moved_and_all_but_complex_ones_combined(dtype):
    @on_ranks(2)
    def _(rank):
        comm, both = sw.Communicator(), np.empty((2, 3), dtype)
        comm.all_gather(np.full(3, rank, dtype), both)
        assert (both == [[0] * 3, [1] * 3]).all()
        if dtype == "complex128":
            with pytest.raises(sw.ArgumentError, match="send must be of float64|recv must be of"):
                comm.all_reduce(both)
        else:
            expected = both + both
            comm.all_reduce(both)
            assert (both == expected).all()


def test_arrays_that_do_not_fit_are_refused_by_name():
    comm, frozen = sw.Communicator(), floats(1, 2)
    frozen.flags.writeable = False
    for message, send, recv in [
        ("send is not contiguous", floats(1, 2, 3, 4)[::2], floats(0, 0)),
        ("send is not contiguous", floats(1, 2)[::-1], floats(0, 0)),
        ("recv is read-only", floats(1, 2), frozen),
        ("recv has 3 x float32, but must have 2 x float32", frozen, floats(0, 0, 0)),
        ("different types", frozen, np.zeros(2, np.int32)),
        ("send is a list", [1.0, 2.0], floats(0, 0)),
        ("DLPack", np.zeros(2, ">f4"), floats(0, 0)),
    ]:
        with pytest.raises(ValueError, match=message):
            comm.all_reduce(send, recv)
    with pytest.raises(sw.ArgumentError, match='op is "mean", but must be one of sum, avg'):
        comm.all_reduce(floats(1), op="mean")
    with pytest.raises(sw.ArgumentError, match="stream must be a shardwise.Stream"):
        comm.barrier(stream=7)
    with pytest.raises(sw.ArgumentError, match="NUL"):
        comm.barrier("a\0b")
    comm.close()
    with pytest.raises(sw.OrderError, match="closed"):
        comm.barrier()


def test_a_mismatch_is_an_exception_on_every_rank():
    @on_ranks(2)
    def _(rank):
        comm = sw.Communicator()
        with pytest.raises(sw.MismatchError, match=r"4 x f32.*3 x f32"):
            comm.all_reduce(np.ones(4 - rank, np.float32))


def test_a_stream_keeps_the_arrays_of_its_work():
    @on_ranks(2)
    def _(rank):
        comm, stream, total = sw.Communicator(), sw.Stream(), floats(0)
        side = comm.split(0)
        if rank == 1:
            side.barrier()
        sent = floats(rank + 1)
        alive = weakref.ref(sent)
        comm.all_reduce(sent, total, stream=stream)
        del sent
        assert alive() is not None
        if rank == 0:
            assert not stream.wait(0.01)
            side.barrier()
        assert stream.wait() and total == 3 and alive() is None


def test_arrays_of_the_library_keep_their_owner_alive():
    @on_ranks(2)
    def _(rank):
        with sw.Communicator() as comm:
            shared = view(comm.alloc(1 << 20))
            shared[:] = rank + 1
            comm.all_reduce(shared)
            with sw.Engine(comm, [sw.Param("w", np.ones(1 << 20, np.float32))]) as engine:
                weights = view(engine.weights("w"))
        del comm, engine
        gc.collect()
        assert (shared == 3).all() and (weights == 1).all()


def test_other_threads_run_while_one_waits_but_cannot_use_its_handle():
    @on_ranks(2)
    def _(rank):
        comm = sw.Communicator()
        side = comm.split(0)
        if rank == 1:
            side.barrier()
            return comm.barrier()
        waiter = threading.Thread(target=comm.barrier)
        waiter.start()
        with pytest.raises(sw.OrderError, match="in use by another call"):
            while True:
                waiter.join(0.05)
                comm.check()
        side.barrier()
        waiter.join()


def test_a_store_and_a_transport_of_the_callers_form_a_job():
    class Store(dict):
        set = dict.__setitem__

    class Wire:
        lock, waiting = threading.Lock(), {}

        def __init__(self, rank):
            self.rank = rank

        def meet(self, route, is_send, data):
            future = Future()
            with self.lock:
                others = self.waiting.setdefault((route, not is_send), [])
                if not others:
                    self.waiting.setdefault((route, is_send), []).append((view(data), future))
                    return future
                other, theirs = others.pop(0)
            np.copyto(*((other, view(data)) if is_send else (view(data), other)))
            theirs.set_result(None)
            future.set_result(None)
            return future

        def send(self, data, to, tag):
            return self.meet((self.rank, to, tag), True, data)

        def receive(self, data, source, tag):
            return self.meet((source, self.rank, tag), False, data)

    store, totals = Store(), []

    def act(rank):
        for how in ({"store": store}, {"transport": Wire(rank)}):
            with sw.Communicator(rank=rank, size=2, **how) as comm:
                comm.all_reduce(total := floats(rank + 1))
                totals.append(total[0])

    threads = [threading.Thread(target=act, args=(rank,)) for rank in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == [3] * 4


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("kind", [ConnectionError, KeyboardInterrupt])
def test_what_a_store_raises_reaches_the_caller(rank, kind):
    class Store:
        def get(self, *_):
            raise kind("from the store")

        set = get

    with pytest.raises(kind, match="from the store"):
        sw.Communicator(rank=rank, size=2, store=Store())


def test_a_store_must_give_bytes():
    class Store:
        def get(self, key):
            return "text"

    with pytest.raises(sw.ArgumentError, match="bytes or None"):
        sw.Communicator(rank=1, size=2, store=Store())


def test_kernels_flatten_clip_and_update():
    context = sw.Context(threads=1)
    grads, params = [floats(3), floats(0, -4)], [floats(1), floats(1, 1)]
    of_grads = sw.TensorList(context, grads, alignment=1)
    of_grads.flatten(flat := np.empty(of_grads.flat_size, np.float16), scale=2)
    assert flat.tolist() == [6, 0, -8] and of_grads.offset(1) == 1
    of_grads.unflatten(flat, scale=0.5, accumulate=True)
    of_grads.norm(norm := np.empty(1))
    assert norm == 10
    steps = np.zeros(2, np.int64)
    sw.update(sw.TensorList(context, params), of_grads, sw.sgd(1), steps, norm=norm, max_norm=1)
    np.testing.assert_allclose(np.concatenate(params), [0.4, 1, 1.8], atol=1e-6)
    of_grads.clip_by_norm(norm, 5)
    of_grads.clip_by_value(3.5)
    np.testing.assert_allclose(np.concatenate(grads), [3, 0, -3.5], atol=1e-6)
    assert steps.tolist() == [1, 1] and sw.assign_buckets(grads + params, 12) == [0, 0, 1, 1]
    with pytest.raises(sw.ArgumentError, match="flat has 2 x float32, but must have 3"):
        of_grads.flatten(floats(0, 0))


def step(engine, gradient):
    engine.acquire(0, backward=True)
    engine.add_grad("w", floats(*gradient))
    engine.release(0, backward=True)
    engine.backward_end()
    engine.step()


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_an_engine_trains_saves_and_resumes_on_other_ranks(stage, tmp_path):
    def make(stage):
        params = [sw.Param("w", floats(1, 2, 3, 4, 5))]
        groups = [sw.adamw(0.1, weight_decay=0)]
        return sw.Engine(sw.Communicator(), params, stage=stage, groups=groups)

    @on_ranks(2)
    def _(rank):
        engine = make(stage)
        step(engine, [1, 2, 3, 4, 5])
        step(engine, [5, 4, 3, 2, 1])
        assert engine.report().norm == pytest.approx(55**0.5) and engine.report().stepped == [True]
        engine.save(
            tmp_path / "a", blobs={"x": b"y"}, rank_blobs={"r": b"%d" % rank}, background=True
        )

    @on_ranks(3)
    def _(rank):
        engine = make(3 - stage)
        assert engine.load(sw.latest_checkpoint(tmp_path)) == ""
        state = engine.export_state()
        step(engine, [9, 9, 9, 9, 9])
        engine.import_state(state)
        step(engine, [1, -1, 1, -1, 1])
        engine.get_tensor("w", "master", weights := np.empty(5, np.float32), root=2)
        if rank == 2:
            expected = [0.736282, 1.744621, 2.710099, 3.750416, 4.746478]
            np.testing.assert_allclose(weights, expected, atol=1e-6)

    with sw.Checkpoint(tmp_path / "a") as checkpoint:
        checkpoint.verify()
        assert [(p.name, p.shape, p.dtype) for p in checkpoint.params] == [("w", [5], "float32")]
        assert (checkpoint.ranks, checkpoint.blob("x"), checkpoint.blob("r", 1)) == (2, b"y", b"1")
        checkpoint.consolidate(tmp_path / "whole.safetensors", dtype="float16")
    assert load_file(tmp_path / "whole.safetensors")["w"].dtype == np.float16
    with pytest.raises(sw.FileError, match="absent"):
        sw.Checkpoint(tmp_path / "absent")


def test_an_engine_lends_its_memory_and_takes_an_optimizer_of_the_callers():
    @on_ranks(2)
    def _(rank):
        params = [sw.Param("w", shape=[2, 100])]
        engine = sw.Engine(sw.Communicator(), params, stage=3, groups=[sw.external()])
        engine.gather_begin(writable=True)
        (weights := view(engine.weights("w")))[:] = 5
        with pytest.raises(sw.OrderError, match="delete them first"):
            engine.gather_end()
        del weights
        engine.gather_end()

        engine.acquire(0, backward=True)
        view(engine.grad_buffer("w")[0])[:] += 2 * rank
        engine.release(0, backward=True)
        engine.backward_end()
        engine.norm()
        engine.clip()
        view(engine.shard("w", "master")[0])[:] -= view(engine.shard("w", "grad")[0])
        engine.update()
        offset, _ = engine.locate("w")
        assert (view(engine.acquire(0))[offset:].view(np.float32)[:200] == 4).all()
        assert engine.memory().weights > 0 and engine.phase("update").count > 0
        with pytest.raises(sw.ArgumentError, match='no parameter "v"'):
            engine.weights("v")


def test_parameters_are_found_and_marked_used_by_name_or_by_index():
    params = [sw.Param(name, shape=[2]) for name in "abc"]
    with sw.Engine(sw.Communicator(), params) as engine:
        engine.add_grad("a", floats(1, 2))
        engine.add_grad("c", floats(3, 4))
        engine.backward_end()
        assert engine.find_used(["c", "b", 0]) == [2, 0]
        engine.edit_grads(["b", 2])
        engine.step()
        assert engine.report().stepped == [False, True, True]


def test_a_groups_settings_are_read_back_after_a_change_and_after_a_load(tmp_path):
    params = [sw.Param("w", floats(1, 2)), sw.Param("b", floats(3), group=1)]
    groups = [sw.sgd(0.5, momentum=0.75), sw.adam(0.25, betas=(0.5, 0.75), eps=0.125)]
    with sw.Engine(sw.Communicator(), params, groups=groups) as engine:
        engine.save(tmp_path / "before")
        sgd, adam = engine.get_optimizer(0), engine.get_optimizer(1)
        assert (sgd.algorithm, sgd.lr, sgd.momentum, sgd.nesterov) == ("sgd", 0.5, 0.75, False)
        assert (adam.algorithm, adam.betas, adam.eps) == ("adam", (0.5, 0.75), 0.125)

        sgd.lr, sgd.momentum, sgd.nesterov, adam.betas = 0.25, 0.5, True, (0.25, 0.5)
        assert engine.get_optimizer(0).lr == 0.5
        engine.set_optimizer(0, sgd)
        engine.set_optimizer(1, adam)
        assert engine.get_optimizer(0).lr == 0.25 and engine.get_optimizer(1).betas == (0.25, 0.5)
        step(engine, [4, 8])  # Nesterov's first step is lr * (1 + momentum) * gradient.
        assert view(engine.weights("w")).tolist() == [-0.5, -1]

        engine.load(tmp_path / "before")
        assert engine.get_optimizer(0).lr == 0.5 and engine.get_optimizer(1).betas == (0.5, 0.75)
        with pytest.raises(sw.ArgumentError, match="group"):
            engine.get_optimizer(2)


def test_the_order_of_gradients_takes_names_or_indices():
    params = [sw.Param(name, shape=[64]) for name in "abc"]
    with sw.Engine(sw.Communicator(), params, bucket_bytes=256, grad_order=["b", 0, "c"]) as engine:
        assert sorted("abc", key=engine.grad_bucket) == ["b", "a", "c"]
    with pytest.raises(sw.ArgumentError, match='no parameter "d"'):
        sw.Engine(sw.Communicator(), params, grad_order=["b", 0, "d"])


def test_settings_show_their_fields():
    assert repr(sw.Communicator()) == "Communicator(device='cpu', rank=0, size=1)"
    assert repr(sw.external()) == "Optimizer(algorithm='external')"
    param = sw.Param("b", shape=[2, 3], dtype="bfloat16", group=1, unit=4, tied_to="a")
    assert repr(param) == (
        "Param(name='b', shape=[2, 3], dtype='bfloat16', group=1, unit=4, tied_to='a', "
        "role='trained')"
    )
    assert repr(sw.Scaler(8, interval=5)) == (
        "Scaler(initial=8.0, growth=2.0, backoff=0.5, interval=5)"
    )
    assert repr(sw.adam(0.5, betas=(0.25, 0.75))) == (
        "Optimizer(algorithm='adam', lr=0.5, weight_decay=0.0, betas=(0.25, 0.75), eps=1e-08)"
    )
    assert repr(sw.sgd(0.5, momentum=0.75, nesterov=True)) == (
        "Optimizer(algorithm='sgd', lr=0.5, weight_decay=0.0, momentum=0.75, dampening=0.0, "
        "nesterov=True)"
    )


def test_reports_show_their_fields_and_cut_a_long_list_short():
    params = [sw.Param(name, shape=[2]) for name in "wabcdefgh"]
    with sw.Engine(sw.Communicator(), params) as engine:
        step(engine, [3, 4])
        assert repr(engine.report()) == (
            "StepReport(norm=5.0, overflow=False, skipped=False, weight=1.0, loss_scale=1.0, "
            "stepped=[True, False, False, False, False, False, ...])"
        )
        assert repr(engine.phase("update")) == "PhaseReport(count=1, bytes=0, seconds=0.0)"
        m = engine.memory()
        assert repr(m) == (
            f"MemoryReport(weights={m.weights}, gradients={m.gradients}, "
            f"optimizer={m.optimizer}, buffers={m.buffers}, offloaded=0, idle=0)"
        )
    assert repr(sw.Sampler(7, 1, 2, remainder="uneven", batch_size=3).lengths) == (
        "Lengths(samples=3, batches=1, longest_samples=4, longest_batches=2, batches_handed_out=0)"
    )


def test_a_sampler_resumes_and_results_come_back_in_order():
    first = sw.Sampler(12, 0, 2, batch_size=3)
    assert first.next_batch() == [8, 5, 7] and first.lengths.batches_handed_out == 1
    state = first.save(0, 1)

    @on_ranks(3)
    def _(rank):
        sampler = sw.Sampler(12, rank, 3)
        sampler.resume(state)
        indices = sampler.indices()
        assert indices == [[2, 1], [10, 11], [3, 6]][rank]
        ordered, results = np.zeros((12, 2), np.int16), np.int16([[i, -i] for i in indices])
        assert (
            sw.gather_results(sw.Communicator(), indices, results, ordered, allow_missing=True) == 6
        )
        assert ordered[11].tolist() == [11, -11] and ordered[8].tolist() == [0, 0]
        only_first = ordered if rank == 0 else None
        missing = sw.gather_results(
            sw.Communicator(), indices, results, only_first, samples=12, allow_missing=True
        )
        assert rank > 0 or missing == 6
