"""Our files in Python's safetensors, and its files in the `shardwise` command.

Usage: interchange_test.py BIN_DIR
"""

import contextlib
import json
import os
import pty
import struct
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import numpy as np
import safetensors
import xxhash
from safetensors.numpy import load_file, save_file

BIN = Path(sys.argv.pop(1)).resolve()
CHUNK = 256 << 10


def shardwise(*words):
    return subprocess.run(
        [BIN / "shardwise", *words], capture_output=True, errors="replace", timeout=200
    )


def errors_on_a_terminal(*words):
    screen, terminal = pty.openpty()
    with subprocess.Popen([BIN / "shardwise", *words], stdout=subprocess.DEVNULL, stderr=terminal):
        os.close(terminal)
        shown = b""
        # Once the command has ended, a read fails.
        with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
            while chunk := file.read(4096):
                shown += chunk
    return shown


def spelled(value):
    """The bytes that a manifest's checksum is of, as docs/checkpoint-format.md has it."""
    if isinstance(value, dict):
        return b"{" + b"".join(spelled(key) + spelled(value[key]) for key in sorted(value)) + b"}"
    if isinstance(value, list):
        return b"[" + b"".join(map(spelled, value)) + b"]"
    if isinstance(value, str):
        return b"%d:%s" % (len(value.encode()), value.encode())
    if isinstance(value, bool):
        return b"true" if value else b"false"
    if isinstance(value, int) or (value.is_integer() and abs(value) <= 2**53):
        return b"%d;" % value
    return b"x" + struct.pack(">d", value).hex().encode()


class Interchange(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.work = Path(cls.enterClassContext(tempfile.TemporaryDirectory(suffix=" é")))
        text = cls.work / "text"
        text.write_text("the quick brown fox")
        options = ["--steps", "2", "--stage", "3", "--precision", "fp16", "--checkpoints", cls.work]
        result = shardwise("run", "-n", "3", "--", BIN / "train_lm", *options, text)
        assert result.returncode == 0, result.stderr
        cls.saved = cls.work / "step-2"
        cls.manifest = json.loads((cls.saved / "shardwise-manifest.json").read_text())
        cls.shards = sorted(cls.saved.glob("shard-*.safetensors"))

    def succeed(self, *words):
        result = shardwise("checkpoint", *words)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result

    def assemble(self, tensor):
        shards = [load_file(path) for path in self.shards]
        return {
            p["name"]: np.concatenate(
                [shards[rank][f"{tensor}/{p['name']}"] for rank, _ in p["pieces"]]
            ).reshape(p["shape"])
            for p in self.manifest["parameters"]
        }

    def assert_same(self, actual, expected):
        self.assertEqual(actual.keys(), expected.keys())
        for name, values in expected.items():
            np.testing.assert_array_equal(actual[name], values, err_msg=name, strict=True)

    def test_checksums_are_as_documented(self):
        rest = {key: value for key, value in self.manifest.items() if key != "checksum"}
        self.assertEqual(xxhash.xxh3_64_hexdigest(spelled(rest)), self.manifest["checksum"])
        for path, listed in zip(self.shards, self.manifest["files"], strict=True):
            data = path.read_bytes()
            start = 8 + struct.unpack_from("<Q", data)[0]
            header = json.loads(data[8:start])
            del header["__metadata__"]
            (_, table_end), *ranges = sorted(entry["data_offsets"] for entry in header.values())
            sums = [
                xxhash.xxh3_64_intdigest(data[start + at : start + min(at + CHUNK, end)])
                for begin, end in ranges
                for at in range(begin, end, CHUNK)
            ]
            self.assertEqual(load_file(path)["/checksums"].view(np.uint64).tolist(), sums)
            seal = xxhash.xxh3_64_hexdigest(data[: start + table_end])
            self.assertEqual(listed, {"bytes": len(data), "checksum": seal})

    def test_progress_is_drawn_on_a_terminal_and_not_in_a_log(self):
        for words in ["verify", self.saved], ["consolidate", self.saved, self.work / "drawn"]:
            self.assertEqual(self.succeed(*words).stderr, "")
            self.assertRegex(errors_on_a_terminal("checkpoint", *words), rb"\r\[#{40}\] 100% of")

    def test_consolidated_files_hold_what_the_shards_do(self):
        out = self.work / "whole.safetensors"
        self.succeed("consolidate", self.saved, out)
        weights = self.assemble("weights")
        self.assertEqual(weights["w1"].shape, (384, 512))
        self.assert_same(load_file(out), weights)

        self.succeed("consolidate", self.saved, out, "--dtype", "own", "--optimizer")
        whole = load_file(out)
        np.testing.assert_array_equal(whole["w2"], weights["w2"].astype(np.float16), strict=True)
        np.testing.assert_array_equal(whole["moment2/w2"], self.assemble("moment2")["w2"])

        folder = self.work / "parts"
        self.succeed("consolidate", self.saved, folder, "--max-file-size", "1.1MB")
        homes = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        self.assertEqual(len(set(homes.values())), 3)
        self.assert_same({name: load_file(folder / f)[name] for name, f in homes.items()}, weights)

    def test_we_read_what_it_writes(self):
        random = np.random.default_rng(1)
        types = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "c8", "?"]
        tensors = {f'é "{t}"\n': (100 * random.random((3, 70))).astype(t) for t in types}
        tensors |= {"scalar": np.array(2, "f4"), "empty": np.zeros((0, 8), "f4")}
        theirs, ours = self.work / "theirs.safetensors", self.work / "ours.safetensors"
        save_file(tensors, theirs, metadata={"note": "[{"})
        self.succeed("consolidate", theirs, ours)
        self.assert_same(load_file(ours), tensors)
        listed = json.loads(self.succeed("inspect", theirs, "--json").stdout)["parameters"]
        self.assertEqual(
            {p["name"]: p["shape"] for p in listed}, {n: list(t.shape) for n, t in tensors.items()}
        )

        self.succeed("consolidate", theirs, ours, "--dtype", "bf16")
        scalar = dict(safetensors.deserialize(ours.read_bytes()))["scalar"]
        self.assertEqual((scalar["dtype"], bytes(scalar["data"])), ("BF16", b"\x00\x40"))

    def test_inspect_and_verify(self):
        summary = json.loads(self.succeed("inspect", f"{self.saved}/", "--json").stdout)
        self.assertEqual((summary["ranks"], summary["elements"]), (3, 597248))
        self.assertEqual(summary["blobs"], [{"name": "progress", "rank": None, "bytes": 64}])
        self.assertEqual(summary["scaler"], self.manifest["scaler"])
        self.assertIn('"w1" F16[384, 512], group 0', self.succeed("inspect", self.saved).stdout)
        self.assertIn("is whole", self.succeed("verify", self.saved).stdout)

        damaged = sorted((self.work / "step-1").glob("shard-*"))[2]
        damaged.write_bytes(damaged.read_bytes()[:-1] + b"\xff")
        result = shardwise("checkpoint", "verify", damaged.parent)
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stderr, damaged.name + ': tensor "moment2/.*" is damaged')


if __name__ == "__main__":
    unittest.main()
